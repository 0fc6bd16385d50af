"""What a run watches in the target: the statements that differ from the base's, and those around them."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...cases.lora_code import names_lora
from ...models import served
from ..targets.base import Base, source_files
from . import diff, own_code, switches
from .statements import UNPARSABLE, Statement, scopes_of


@dataclass(frozen=True, eq=False)
class Change:
    # The tracer, the results and the findings know a statement by its position here.
    statements: list[Statement] = field(default_factory=list)
    # Those that differ in something that runs, relative to the `sglang` package.
    files: frozenset[str] = frozenset()
    # The statements that the search is after.
    goals: frozenset[int] = frozenset()
    # A case that runs one of these may be affected by the change.
    entrances: frozenset[int] = frozenset()
    # See `switches.added`.
    switches: dict[str, set[int]] = field(default_factory=dict)

    def way_to(self, number: int) -> Iterator[int]:
        """The statements that have to run before this one can, the nearest first."""
        while (after := self.statements[number].after) is not None:
            yield (number := after)

    @functools.cached_property
    def on_the_way(self) -> frozenset[int]:
        found = set[int]()
        for goal in self.goals:
            for number in self.way_to(goal):
                if number in found:
                    break
                found.add(number)
        return frozenset(found - self.goals)

    @functools.cached_property
    def changed(self) -> frozenset[int]:
        return frozenset(number for number in self.goals if self.statements[number].is_changed)

    @functools.cached_property
    def counted(self) -> frozenset[int]:
        return frozenset(number for number in self.changed if self.statements[number].is_counted)

    @functools.cached_property
    def changed_outside_functions(self) -> dict[str, list[Statement]]:
        """By file."""
        found: dict[str, list[Statement]] = {}
        for one in (self.statements[number] for number in sorted(self.changed)):
            found.setdefault(one.file, []).extend([] if one.function else [one])
        return found

    @functools.cached_property
    def files_with_goals(self) -> frozenset[str]:
        return frozenset(self.statements[number].file for number in self.goals)

    @functools.cached_property
    def has_kernels(self) -> bool:
        """Whether a file with goals has a Triton kernel."""
        return any("triton.jit" in one.text for one in self.statements if one.file in self.files_with_goals)

    def models(self, root: Path) -> list[str]:
        """The classes that a changed file registers. Those with a change to LoRA's own code come first."""
        own = {one.file for number in self.changed if (one := self.statements[number]).is_own}
        files = {name: served.file_of(module) for name, module in served.entry_classes(root).items()}
        return sorted(
            (name for name in files if files[name] in self.files), key=lambda n: (files[n] not in own, n)
        )

    def closeness(self, number: int) -> float:
        """What reaching the statement is worth to the search. Any case may be the first to import a file."""
        if not self.statements[number].function and number not in self.entrances:
            return 0
        if number in self.goals:
            return 1
        return 0.4 if number in self.on_the_way else 0.1 if number in self.entrances else 0.05

    @functools.cached_property
    def is_about_lora(self) -> bool:
        goals = (self.statements[number] for number in self.goals)
        names = any(one.is_own or names_lora(one.text) for one in goals)
        return names or any(map(names_lora, self.files))

    def probes(self) -> dict[str, list[tuple[int, int, int, str]]]:
        """As the tracer takes them."""
        by_file: dict[str, list[tuple[int, int, int, str]]] = {}
        for number, one in enumerate(self.statements):
            how = "measure" if number in self.goals or number in self.on_the_way else "note"
            how = "read" if one.form == "data" else how if one.function else "import"
            by_file.setdefault(one.file, []).append((one.line, one.column, number, how))
        return by_file


def _files_with_own_code(root: Path, but: frozenset[str]) -> Iterator[diff.FileDiff]:
    for file in source_files(root):
        if file.endswith(".py") and file not in but and own_code.may_have_own_code(root, file):
            # A case that needs such a file will say what is wrong with it.
            with contextlib.suppress(*UNPARSABLE):
                yield diff.FileDiff(file, scopes_of(file, (root / "sglang" / file).read_bytes()))


def of(root: Path, base: Base, seeks_all_of_lora: bool = False) -> Change:
    """With `seeks_all_of_lora`, every statement in LoRA's own functions is a goal too."""
    diffs = diff.of_files(root, base.target.root, base.differing) if base.target else []
    files = frozenset(found.file for found in diffs)
    statements: list[Statement] = []
    goals, entrances = set[int](), set[int]()
    for found in (*diffs, *(_files_with_own_code(root, files) if seeks_all_of_lora else ())):
        for name, scope in found.scopes.items():
            is_own, start = own_code.is_own(root, found.file, name), len(statements)
            is_sought = seeks_all_of_lora and is_own and bool(name)
            has_goals = is_sought or any(one.is_changed for one in scope.statements)
            # Of another function in a changed file, it is enough to know that a case entered it.
            for one in (
                scope.statements if has_goals else scope.statements[: bool(name and found.file in files)]
            ):
                one.is_own |= is_own
                one.after = None if one.after is None else start + one.after
                if one.is_changed or is_sought:
                    goals.add(len(statements))
                if (name and (has_goals or found.bears_on_all)) or one.form == "data":
                    entrances.add(len(statements))
                statements.append(one)

    @functools.cache
    def before() -> bytes:
        paths = (base.target.root / "sglang" / file for file in files if base.target)
        return b"".join(path.read_bytes() for path in paths if path.is_file())

    added = switches.added(statements, lambda name: name.encode() not in before())
    return Change(statements, files, frozenset(goals), frozenset(entrances), added)
