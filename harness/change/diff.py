"""Marks the statements in which a tree differs from its base."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .own_code import is_own
from .statements import UNPARSABLE, Scope, Statement, scopes_of

_CONSTANT = re.compile(r"(_*[A-Z][A-Z0-9_]*)\b[^=(]*=")


@dataclass
class FileDiff:
    file: str
    # The target's. There are none if it has deleted the file.
    scopes: dict[str, Scope] = field(default_factory=dict)
    # The functions that only one side has in this file.
    added: list[str] = field(default_factory=list)
    removed: dict[str, Scope] = field(default_factory=dict)
    # Something was altered or taken away outside functions, which may bear on any function of the file.
    bears_on_all: bool = False

    @property
    def is_changed(self) -> bool:
        statements = (one for scope in self.scopes.values() for one in scope.statements)
        return (
            self.bears_on_all or bool(self.added or self.removed) or any(one.is_changed for one in statements)
        )


def _around(scope: Scope, gap: int, path: tuple[str, ...]) -> Iterator[Statement]:
    """The neighbours of a statement that stood at `gap`, in the block at `path`."""
    before = next((i for i in reversed(range(gap)) if len(scope.paths[i]) <= len(path)), None)
    if before is not None:
        yield scope.statements[before]
    if scope.paths[gap : gap + 1] == [path]:
        yield scope.statements[gap]


def _mark(old: Scope, new: Scope) -> list[Statement]:
    """Returns the old statements that are gone."""
    sides = old.keys(new), new.keys(old)
    if sides[0] == sides[1]:
        return []
    gone: list[Statement] = []
    edits = [
        edit
        for edit in difflib.SequenceMatcher(None, *sides, autojunk=False).get_opcodes()
        if edit[0] != "equal"
    ]
    for _, _, _, start, end in edits:
        for statement in new.statements[start:end]:
            statement.is_changed = True
    for _, old_start, old_end, start, end in edits:
        gone += (deleted := old.statements[old_start:old_end])
        counts = any(one.is_counted for one in deleted)
        is_replaced = any(one.is_counted or not counts for one in new.statements[start:end])
        for neighbour in _around(new, start, old.paths[old_start]) if deleted and not is_replaced else ():
            neighbour.is_counted = neighbour.form != "talk" and (
                counts or (neighbour.is_changed and neighbour.is_counted)
            )
            neighbour.is_changed = True
    return gone


def _mark_readers(scopes: Iterable[Scope], gone: list[Statement]) -> None:
    """A constant's new value is tested where it is used."""
    if names := [found[1] for one in gone if (found := _CONSTANT.match(one.text))]:
        read = re.compile(rf"\b({'|'.join(names)})\b")
        for statement in (one for scope in scopes for one in scope.statements):
            statement.is_changed |= bool(statement.function and read.search(statement.text))


def _whole(file: str, line: int = 1) -> dict[str, Scope]:
    scope = Scope()
    scope.statements, scope.paths = [Statement(file, line, form="data", is_changed=True)], [()]
    return {"": scope}


def _of_data(file: str, old: bytes | None, new: bytes) -> FileDiff:
    with contextlib.suppress(ValueError, RecursionError):
        if old is not None and json.dumps(json.loads(old)) == json.dumps(json.loads(new)):
            return FileDiff(file)
    return FileDiff(file, _whole(file))


def _of_python(file: str, old_source: bytes, new_source: bytes) -> FileDiff:
    try:
        new = scopes_of(file, new_source)
    except UNPARSABLE as error:
        return FileDiff(file, _whole(file, getattr(error, "lineno", None) or 1))
    old = {"": Scope()}
    with contextlib.suppress(*UNPARSABLE):
        old = scopes_of(file, old_source)
    gone = {name: _mark(old[name], new[name]) for name in new if name in old}[""]
    _mark_readers(new.values(), gone)
    for scope in (*old.values(), *new.values()):
        # The syntax trees of two releases would take gigabytes.
        scope.nodes = []
    removed = {name: scope for name, scope in old.items() if name not in new}
    bears_on_all = bool(removed) or any(one.form != "import" for one in gone)
    return FileDiff(file, new, [name for name in new if name not in old], removed, bears_on_all)


def _of_file(root: Path, base: Path, file: str) -> FileDiff:
    old, new = (
        path.read_bytes() if path.is_file() else None
        for path in (base / "sglang" / file, root / "sglang" / file)
    )
    if file.endswith(".py"):
        found = _of_python(file, old or b"", new or b"")
    else:
        found = FileDiff(file) if new is None else _of_data(file, old, new)
    found.bears_on_all |= new is None
    return found


def _mark_classes_that_lost_a_method(root: Path, found: FileDiff) -> None:
    """A method that is gone lets its parent's take over."""
    for name in found.removed:
        head = re.compile(rf"(@.* )?class {re.escape(name.rpartition('.')[0].rpartition('.')[2])}\b[(:]")
        for statement in (one for one in found.scopes[""].statements if head.match(one.text)):
            statement.is_changed = True
            statement.is_own |= is_own(root, found.file, name)


def of_files(root: Path, base: Path, files: Iterable[str]) -> list[FileDiff]:
    """Leaves out the files that differ in nothing that runs."""
    diffs = [found for file in files if (found := _of_file(root, base, file)).is_changed]
    removed = {name: scope for found in diffs for name, scope in found.removed.items()}
    for found in diffs:
        for name in found.added:
            # A function that has moved here is changed only where it differs, but has to be entered.
            _mark(removed.get(name, Scope()), found.scopes[name])
            found.scopes[name].statements[0].is_changed = True
        _mark_classes_that_lost_a_method(root, found)
    return diffs
