"""How a property's draws become the cases that run. The property picks its plan by how it calls `conforms`."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cases import files, launches
from ...cases.recipes import Recipe
from ...cases.types import AlignmentCase, ArchitectureCase, Case, Compilation
from ...models import served
from ...models.published import CannotBuild
from ..change import Change
from ..failures import Outcome
from ..known import BUILT_IN, Entry, KnownFindings
from ..workers import compilation
from ..workers.pool import group_sizes
from . import quantization
from .budget import Allowance, Draw
from .corpus import Corpus
from .profiles import PROFILES
from .property import FEWEST_TO_JUDGE, Search
from .results import property_of
from .settings import Settings

# Of the cases that take seconds, a change's probe runs no more than this. The others come first in its turns.
_MOST_SLOW_PROBES = 4
# About as many as launch each kernel once.
_CASES_FOR_A_KERNEL = 30


@dataclass
class Plan:
    """Runs the cases as they are drawn."""

    search: Search
    allowance: Allowance
    draw: Draw
    settings: Settings
    known: KnownFindings
    # The target's folder.
    root: Path
    change: Change
    # Of a timed run.
    corpus: Corpus | None = None
    # The known findings that -k selects, if it does not select all.
    only: frozenset[str] | None = None

    def _run(self, case: Case, pinned: bool = False, is_varied: bool = False) -> Outcome:
        outcome = self.search.run(case, pinned, is_varied)
        if self.corpus:
            self.corpus.add(case, outcome, self.change, is_drawn=not is_varied)
        return outcome

    def _run_all(self, cases: Iterable[Case | None]) -> None:
        for case in filter(None, cases):
            self._run(case)
            if self.search.finished:
                break

    def carry_out(self, drawn: Iterator[Any]) -> None:
        search, allowance = self.search, self.allowance
        self._run_all(drawn)
        if search.may_be_unlucky and not search.finished and allowance.part != "opening":
            allowance.limit += FEWEST_TO_JUDGE
            self._run_all(itertools.takewhile(lambda _: search.may_be_unlucky, allowance.take(self.draw)))

    def _after_the_probe(self, skipped: int) -> Iterator[Case | None]:
        """None stands for a case that could not be made."""
        return itertools.islice(self.draw(None, self.allowance.limit), skipped, None)

    def take_turn(self, corpus: Corpus, goes_on: Callable[[], bool]) -> None:
        """Runs variations of the corpus, and further drawn cases among them."""
        fresh, device = self._after_the_probe(corpus.drawn), self.settings.device
        while goes_on() and not self.search.finished:
            started = time.monotonic()
            if varied := corpus.variation(self.change, device):
                self._run(varied, is_varied=True)
            elif drawn := list(itertools.islice(fresh, 1)):
                corpus.drawn += 1
                self._run_all(drawn)
            elif varied := corpus.variation(self.change, device, must=True):
                self._run(varied, is_varied=True)
            else:
                return
            corpus.charge(time.monotonic() - started)


class OnArchitectures(Plan):
    """Makes each recipe a case, on an architecture that the target registers."""

    def _pairs(self, recipes: Iterator[Recipe]) -> Iterator[tuple[str, Recipe]]:
        # Imported here because it brings in torch, transformers and PEFT.
        from . import architectures

        # The opening has had the changed models.
        changed = [] if self.allowance.part == "rest" else self.change.models(self.root)
        seed = f"{self.settings.seed}/{property_of(self.search.result.name)}"
        return architectures.pairs(recipes, self.root, changed, seed, self.settings.is_for_a_change)

    def _built(self, name: str, recipe: Recipe) -> ArchitectureCase | None:
        from . import architectures

        try:
            return architectures.case_of(name, recipe)
        except CannotBuild as reason:
            self.search.skip(f"{name}: {reason}")
            self.search.result.untested_models.setdefault(name, f"has no twin: {reason}")
            return None

    def _run(self, case: Case, pinned: bool = False, is_varied: bool = False) -> Outcome:
        outcome = super()._run(case, pinned, is_varied)
        if isinstance(case, ArchitectureCase) and outcome.reason:
            why = f"could not be tested: {outcome.reason[:200]}"
            self.search.result.untested_models.setdefault(launches.architecture(case), why)
        return outcome

    @property
    def _probes(self) -> int:
        return min(max(2 * len(self.change.models(self.root)), self.allowance.limit), _MOST_SLOW_PROBES)

    def carry_out(self, drawn: Iterator[Recipe]) -> None:
        from . import architectures

        if (first := next(drawn, None)) is None:
            return
        pairs = itertools.islice(
            self._pairs(itertools.chain([first], drawn)), self._probes if self.corpus else None
        )
        self._run_all(itertools.starmap(self._built, pairs))
        if self.allowance.part != "opening" and not self.search.result.effective:
            # Half of the architectures cannot run, so a whole sample may not. One that must run tells why.
            self.search.run(architectures.plainest(first))

    def _after_the_probe(self, skipped: int) -> Iterator[Case | None]:
        pairs = itertools.islice(self._pairs(self.draw(None, 0)), self._probes + skipped, None)
        return itertools.starmap(self._built, pairs)


class OnAdapterFolders(OnArchitectures):
    """Gives each recipe the next of the things that trainers leave in a folder. The model is a plain one."""

    def _pairs(self, recipes: Iterator[Recipe]) -> Iterator[tuple[str, Recipe]]:
        from . import architectures

        return architectures.with_each_folder(recipes)


class OnQuantizationMethods(OnArchitectures):
    """Makes each recipe a start-up with the next of the target's quantization methods, until each has had one."""

    def _pairs(self, recipes: Iterator[Recipe]) -> Iterator[tuple[str, Recipe]]:
        registered = self.search.verdicts.target.evaluator.quantization_methods()
        order = quantization.launches(registered, self.change.files, str(self.settings.seed))
        return quantization.pairs(
            recipes, itertools.cycle(order) if self.corpus else order[self.allowance.taken :]
        )


@dataclass
class WithCompilation(Plan):
    """Then compiles a sample of what the cases have launched. A timed run takes the kernels of the watched files."""

    # By a kernel and its branches, the first case that took them.
    launched: dict[tuple[object, ...], Case] = field(default_factory=dict)

    @property
    def _most(self) -> int:
        return round(PROFILES[self.settings.profile].compilations * self.settings.scale)

    def _compiling(self, kernel: object, case: Case) -> list[Case]:
        if isinstance(case, AlignmentCase | ArchitectureCase):
            return []
        return [
            replace(case, compilation=Compilation(str(kernel), one)) for one in self.settings.architectures
        ]

    def _run(self, case: Case, pinned: bool = False, is_varied: bool = False) -> Outcome:
        if getattr(case, "compilation", None):
            return self.search.run(case)
        outcome, corpus = super()._run(case, pinned, is_varied), self.corpus
        for record in sorted(outcome.specialisations) if outcome.verdict == "pass" else ():
            self.launched.setdefault(branches := compilation.branches_of(record), case)
            is_watched = compilation.file_of(record) in self.change.files_with_goals
            if (
                corpus
                and is_watched
                and branches not in corpus.compiled
                and len(corpus.compiled) < self._most
            ):
                corpus.compiled.add(branches)
                corpus.waiting += self._compiling(branches[0], case)
        return outcome

    def _sample(self) -> list[tuple[str, Case]]:
        """Every kernel once, and then further branches of each in turn."""
        turns, ranked = Counter[object](), []
        for (kernel, *_), case in self.launched.items():
            turns[kernel] += 1
            ranked.append((turns[kernel], str(kernel), case))
        every = dict.fromkeys((kernel, case) for _, kernel, case in sorted(ranked, key=lambda one: one[:2]))
        return list(every)[: self._most]

    def carry_out(self, drawn: Iterator[Case]) -> None:
        super().carry_out(drawn)
        if self.corpus is None:
            self._run_all(one for kernel, case in self._sample() for one in self._compiling(kernel, case))
        elif self.change.has_kernels:
            self._run_all(self.draw(_CASES_FOR_A_KERNEL, self.allowance.limit))
            self.corpus.drawn = _CASES_FOR_A_KERNEL
            self._run_all(self.corpus.waiting[:_MOST_SLOW_PROBES])
            del self.corpus.waiting[:_MOST_SLOW_PROBES]


class PinnedCases(Plan):
    """Runs the pinned cases that start no engine, and looks for the known findings that are fixed."""

    starts_engine = False

    def _distance(self, case: Case, entry: Entry | None) -> int:
        """0 if its model or its cause has changed, 1 if only the cause's file has, and else 2."""
        change, cause = self.change, entry.cause if entry else None
        if isinstance(case, ArchitectureCase):
            model = served.entry_classes(self.root).get(launches.architecture(case), served.FALLBACK)
            if served.file_of(model) in change.files:
                return 0
        if cause is None or cause.file not in change.files:
            return 2
        names = {
            one.function.rpartition(".")[2]
            for n in change.changed
            if (one := change.statements[n]).file == cause.file
        }
        return int(cause.function.rpartition(".")[2] not in names)

    def _distances(self) -> dict[Case, int]:
        entries = [entry for entry in self.known.entries if self.only is None or entry.id in self.only]
        owners: dict[Case, Entry | None] = {case: e for e in entries for case in self.known.pinned[e.id]}
        for path in sorted(BUILT_IN.with_name("pinned").glob("*.json")) if self.only is None else ():
            owners.setdefault(files.load(path), None)
        return {case: self._distance(case, entry) for case, entry in owners.items()}

    def _is_due(self, case: Case, distance: int) -> bool:
        """An architecture's case takes seconds. So `ci` runs a third, and those whose files have changed."""
        if not isinstance(case, ArchitectureCase) or self.settings.minutes or self.only:
            return True
        is_in_this_seeds_third = (int(files.case_id(case), 16) + self.settings.seed) % 3 == 0
        return is_in_this_seeds_third or distance < 2

    def _cases(self) -> tuple[list[Case], list[Case]]:
        """Those to run now, and those that are left to a change's turns."""
        due = {case: distance for case, distance in self._distances().items() if self._is_due(case, distance)}
        if self.only or not (self.starts_engine and self.settings.is_for_a_change):
            return sorted(due, key=group_sizes), []
        slow = [case for case in due if case.kind.starts_engine]
        slow.sort(key=lambda case: (due[case], isinstance(case, ArchitectureCase)))
        probes = min(max(1, sum(not due[case] for case in slow)), _MOST_SLOW_PROBES)
        return slow[:probes], slow[probes:]

    def _run(self, case: Case, pinned: bool = False, is_varied: bool = False) -> Outcome:
        return super()._run(case, not is_varied, is_varied)

    def carry_out(self, drawn: Iterator[Case]) -> None:
        search, (due, _) = self.search, self._cases()
        self._run_all(case for case in due if case.kind.starts_engine == self.starts_engine)
        for entry in search.verdicts.entries:
            engines = [case.kind.starts_engine for case in self.known.pinned[entry.id] if case in due]
            if engines and any(engines) == self.starts_engine and not search.finished:
                search.look_for_fix(entry)

    def _after_the_probe(self, skipped: int) -> Iterator[Case | None]:
        return iter(self._cases()[1][skipped:])


class PinnedHistories(PinnedCases):
    """Runs the pinned cases that start an engine, which take much longer."""

    starts_engine = True
