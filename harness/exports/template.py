"""Fills in a file of `templates/`. Each is a whole script, with simple values in place of a case's."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_TEMPLATES = Path(__file__).with_name("templates")


class _Statement(NamedTuple):
    blank_lines_before: int
    comments: list[str]
    lines: list[str]
    defines: str | None
    uses: set[str]


def _name_defined_by(node: ast.stmt) -> str | None:
    """None for the test and what runs it, which are always kept."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return node.names[0].name.partition(".")[0]
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0])
    return node.name if isinstance(node, ast.FunctionDef) else None


def _statements(source: str) -> Iterator[_Statement]:
    """The top-level statements after the docstring."""
    lines, (docstring, *nodes) = source.split("\n"), ast.parse(source).body
    end = docstring.end_lineno
    for node in nodes:
        before, end = lines[end : node.lineno - 1], node.end_lineno
        uses = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        own = lines[node.lineno - 1 : end]
        yield _Statement(before.count(""), list(filter(None, before)), own, _name_defined_by(node), uses)


def _text(heading: list[str], statements: Iterable[_Statement]) -> str:
    blocks = ([""] * one.blank_lines_before + one.comments + one.lines for one in statements)
    return "\n".join([*heading, *(line for block in blocks for line in block), ""])


def _needed(statements: list[_Statement]) -> Iterator[_Statement]:
    names: set[str | None] = {None}
    while further := {name for one in statements if one.defines in names for name in one.uses} - names:
        names |= further
    gap = 0
    for one in statements:
        gap = min(max(gap, one.blank_lines_before), 2)
        if one.defines in names:
            yield one._replace(blank_lines_before=gap)
            gap = 0


def filled(name: str, heading: list[str], definitions: dict[str, list[str]]) -> str:
    """Each definition takes the place of the template's own. Whatever the test then does not use is left out."""
    statements = _statements((_TEMPLATES / f"{name}.py").read_text())
    whole = _text(
        heading[:1], (one._replace(lines=definitions.get(one.defines or "", one.lines)) for one in statements)
    )
    return _text(heading, _needed(list(_statements(whole))))
