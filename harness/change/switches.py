"""Finds the boolean switches that a change adds, and the statements that ask for them."""

import re
from collections.abc import Callable, Sequence

from .statements import Statement

_VARIABLE = re.compile(
    r"""^([A-Z]\w+) = EnvBool\(\s*False
    |bool_env\w*\(\s*["']([A-Z]\w+)
    |(?:getenv|environ\.get)\(\s*["']([A-Z]\w+)(?=.*["'](?:0|1|[Tt]rue|[Ff]alse)["'])
    |^(?:el)?if\ .*(?:getenv|environ\.get)\(\s*["']([A-Z]\w+)["']\s*\)\s*(?::|and|or)""".replace(
        " = ", r"\ =\ "
    ),
    re.VERBOSE,
)
_FLAG = re.compile(r"([a-z]\w+): .*\bbool\b.* = (False|None)$")
_HAS_FLAGS = re.compile(r"server_args|arg_groups")
_ASSIGNED = re.compile(r"(?:self\.)?(\w+)(?::[^=]+)? = ")
# Each needs an import of SGLang of its own.
_MOST = 4


def _declared(statement: Statement) -> str | None:
    if found := _VARIABLE.search(statement.text):
        return next(filter(None, found.groups()))
    found = _FLAG.match(statement.text) if _HAS_FLAGS.search(statement.file) else None
    return found[1] if found and not statement.function else None


def _readers(name: str, changed: dict[int, Statement]) -> set[int]:
    """The statements that name the switch, or anything that has been given its value."""
    names, readers = {name}, set[int]()
    while True:
        read = re.compile(rf"\b({'|'.join(names)})\b")
        found = {number for number, one in changed.items() if read.search(one.text)}
        if found == readers:
            return {number for number in readers if changed[number].function}
        readers = found
        for statement in (changed[number] for number in found):
            if assigned := _ASSIGNED.match(statement.text):
                names.add(assigned[1])
            elif statement.text.startswith("return "):
                names.add(statement.function.rpartition(".")[2])


def added(statements: Sequence[Statement], is_new: Callable[[str], bool]) -> dict[str, set[int]]:
    """By a variable's name, or a field of ServerArgs, the positions of the changed statements that read it."""
    changed = {number: one for number, one in enumerate(statements) if one.is_changed}
    names = dict.fromkeys(name for one in changed.values() if (name := _declared(one)) and is_new(name))
    about_lora = " ".join(one.text for one in changed.values() if one.is_own)
    chosen = sorted(names, key=lambda name: name not in about_lora and "lora" not in name.lower())[:_MOST]
    return {name: readers for name in chosen if (readers := _readers(name, changed))}
