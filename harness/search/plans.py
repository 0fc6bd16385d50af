"""How a property's draws become the cases that run. The property picks its plan by how it calls `conforms`."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cases import files, launches
from ...cases.recipes import Recipe
from ...cases.types import AlignmentCase, ArchitectureCase, Case, Compilation
from ...models import served
from ..failures import Outcome
from ..known import BUILT_IN, Entry, KnownFindings
from ..workers import compilation
from ..workers.pool import group_sizes
from .budget import Allowance, Draw
from .profiles import PROFILES
from .property import FEWEST_TO_JUDGE, Search
from .settings import Settings


@dataclass
class Plan:
    """Runs the cases as they are drawn."""

    search: Search
    allowance: Allowance
    draw: Draw
    settings: Settings
    known: KnownFindings
    # The folders of the target, and of its base.
    root: Path
    base_root: Path | None

    def _run(self, case: Case) -> Outcome:
        outcome = self.search.run(case)
        self.allowance.spend(case, outcome)
        return outcome

    def _run_all(self, cases: Iterable[Case]) -> None:
        for case in cases:
            self._run(case)
            if self.search.finished or (self.allowance.has_had_its_time and not self.search.may_be_unlucky):
                break

    def carry_out(self, drawn: Iterator[Any]) -> None:
        search, allowance = self.search, self.allowance
        self._run_all(drawn)
        if search.may_be_unlucky and not search.finished and allowance.limit and allowance.part != "opening":
            allowance.give(cases=FEWEST_TO_JUDGE)
            self._run_all(itertools.takewhile(lambda _: search.may_be_unlucky, allowance.take(self.draw)))


class OnArchitectures(Plan):
    """Makes each recipe a case, on an architecture that the target registers."""

    def carry_out(self, drawn: Iterator[Recipe]) -> None:
        # Imported here because it brings in torch, transformers and PEFT.
        from . import architectures

        if (first := next(drawn, None)) is None:
            return
        search, part = self.search, self.allowance.part
        # The opening has had the changed models.
        base = None if part == "rest" else self.base_root
        recipes, seed = itertools.chain([first], drawn), f"{self.settings.seed}/{search.result.name}"
        self._run_all(architectures.cases(recipes, self.root, base, seed, search.skip))
        if part != "opening" and not search.result.effective:
            # Half of the architectures cannot run, so a whole sample may not. One that must run tells why.
            search.run(architectures.plainest(first))


@dataclass
class WithCompilation(Plan):
    """Then compiles a sample of what the cases have launched."""

    # By a kernel and its branches, the first case that took them.
    launched: dict[tuple[object, ...], Case] = field(default_factory=dict)

    def _run(self, case: Case) -> Outcome:
        outcome = super()._run(case)
        for record in sorted(outcome.specialisations) if outcome.verdict == "pass" else ():
            self.launched.setdefault(compilation.branches_of(record), case)
        return outcome

    def _sample(self) -> list[tuple[str, Case]]:
        """Every kernel once, and then further branches of each in turn."""
        turns, ranked = Counter[object](), []
        for (kernel, *_), case in self.launched.items():
            turns[kernel] += 1
            ranked.append((turns[kernel], str(kernel), case))
        every = dict.fromkeys((kernel, case) for _, kernel, case in sorted(ranked, key=lambda one: one[:2]))
        return list(every)[: round(PROFILES[self.settings.profile].compilations * self.settings.scale)]

    def carry_out(self, drawn: Iterator[Case]) -> None:
        allowance = self.allowance
        for_compiling = allowance.seconds_left / 2 if math.isfinite(allowance.deadline) else 0
        allowance.give(seconds=-for_compiling)
        super().carry_out(drawn)
        allowance.give(seconds=for_compiling)
        for (kernel, case), architecture in itertools.product(self._sample(), self.settings.architectures):
            if self.search.finished or allowance.seconds_left < 0:
                return
            if not isinstance(case, AlignmentCase):
                self.search.run(replace(case, compilation=Compilation(kernel, architecture)))


class PinnedCases(Plan):
    """Runs the pinned cases that start no engine, and looks for the known findings that are fixed."""

    starts_engine = False

    def _has_changed(self, case: ArchitectureCase, entry: Entry | None) -> bool:
        model = served.entry_classes(self.root).get(launches.architecture(case), served.FALLBACK)
        own = [Path(served.FOLDER, f"{model}.py")]
        if entry and entry.cause:
            own.append(Path("sglang", entry.cause.file))
        return any(self.base_root and served.differs(self.root, self.base_root, path) for path in own)

    def _is_due(self, case: Case, entry: Entry | None) -> bool:
        """An architecture's case takes seconds. So `ci` runs a third, and those whose files have changed."""
        if not isinstance(case, ArchitectureCase) or self.settings.minutes:
            return True
        is_in_this_seeds_third = (int(files.case_id(case), 16) + self.settings.seed) % 3 == 0
        return is_in_this_seeds_third or self._has_changed(case, entry)

    def carry_out(self, drawn: Iterator[Case]) -> None:
        super().carry_out(drawn)
        search, pinned = self.search, self.known.pinned
        owners: dict[Case, Entry | None] = {case: e for e in self.known.entries for case in pinned[e.id]}
        for path in sorted(BUILT_IN.with_name("pinned").glob("*.json")):
            owners.setdefault(files.load(path), None)
        due = dict.fromkeys(case for case, entry in owners.items() if self._is_due(case, entry))
        for case in sorted(due, key=group_sizes):
            if case.kind.starts_engine == self.starts_engine and not search.finished:
                search.run(case, pinned=True)
        for entry in search.verdicts.entries:
            engines = [case.kind.starts_engine for case in pinned[entry.id] if case in due]
            if engines and any(engines) == self.starts_engine and not search.finished:
                search.look_for_fix(entry)


class PinnedHistories(PinnedCases):
    """Runs the pinned cases that start an engine, which take much longer."""

    starts_engine = True
