"""Finds the boolean switches that a change adds, and the statements that ask for them."""

import itertools
import re
from collections.abc import Callable, Sequence

from ...cases.lora_code import names_lora
from .statements import Statement

_READ = r"""(?:getenv|environ\.get)\(\s*["']([A-Z]\w+)["']"""
_VARIABLES = (
    r"^([A-Z]\w+) = EnvBool\(\s*False",
    r"""bool_env\w*\(\s*["']([A-Z]\w+)""",
    rf"""{_READ}.*["'](?:0|1|[Tt]rue|[Ff]alse)["']""",
    rf"(?:if|not|and|or|bool\()\s*\(?os\.{_READ}\s*\)",
    r"""["']([A-Z]\w+)["'] in os\.environ""",
)
_VARIABLE = re.compile("|".join(_VARIABLES))
_FLAG = re.compile(r"([a-z]\w+): .*\bbool\b.* = (?:False|None)$")
_HAS_FLAGS = re.compile(r"server_args|arg_groups")
_ASSIGNED = re.compile(r"(\w+)(?::[^=]+)? = ")
# Each needs an import of SGLang of its own.
_MOST = 4


def _declared(statement: Statement) -> str | None:
    if found := _VARIABLE.search(statement.text):
        name = next(filter(None, found.groups()))
        # Any other belongs to a library.
        return name if name.startswith("SGL") or statement.is_own else None
    found = _FLAG.match(statement.text) if _HAS_FLAGS.search(statement.file) else None
    return found[1] if found and not statement.function else None


def _readers(name: str, changed: dict[int, Statement]) -> set[int]:
    """The statements in functions that name the switch, or a global that has been given its value."""
    outside = (one.text for one in changed.values() if not one.function and name in one.text)
    names = {name, *(found[1] for text in outside if (found := _ASSIGNED.match(text)))}
    read = re.compile(rf"\b({'|'.join(names)})\b")
    return {number for number, one in changed.items() if one.function and read.search(one.text)}


def added(statements: Sequence[Statement], is_new: Callable[[str], bool]) -> dict[str, set[int]]:
    """By a variable's name, or a field of ServerArgs, the positions of the changed statements that read it."""
    changed = {number: one for number, one in enumerate(statements) if one.is_changed}
    about_lora = " ".join(one.text for one in changed.values() if one.is_own)
    declared = dict.fromkeys(filter(None, map(_declared, changed.values())))
    names = sorted(declared, key=lambda name: not (name in about_lora or names_lora(name)))
    chosen = itertools.islice(filter(is_new, names), _MOST)
    return {name: readers for name in chosen if (readers := _readers(name, changed))}
