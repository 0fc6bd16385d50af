"""Writes values as Python source. Whatever text they hold stays a literal."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

from ..errors import one_line

WIDTH = 120


def literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{literal(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    text = ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text


def filled(opening: str, items: Iterable[str], closing: str, indent: str = "") -> list[str]:
    """Lists items on one line if that fits, and otherwise with as many on each line as do."""
    items = list(items)
    if len(whole := f"{indent}{opening}{', '.join(items)}{closing}") <= WIDTH:
        return [whole]
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= WIDTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{indent}    {item},")
    return [f"{indent}{opening}", *lines, f"{indent}{closing}"]


def assignment(name: str, value: Any, indent: str = "") -> list[str]:
    if isinstance(value, dict):
        items = (f"{literal(key)}: {literal(item)}" for key, item in value.items())
        return filled(f"{name} = {{", items, "}", indent)
    if isinstance(value, list | tuple):
        return filled(f"{name} = [", map(literal, value), "]", indent)
    return [f"{indent}{name} = {literal(value)}"]


def constants(**values: Any) -> dict[str, list[str]]:
    return {name: assignment(name, value) for name, value in values.items()}


def comment(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), WIDTH, initial_indent="# ", subsequent_indent="# ")


def heading(title: str, is_control: bool) -> list[str]:
    """The first line cannot be the title, which Python might read as the name of an encoding."""
    usage = (
        "The same with the cause taken away: it passes." if is_control else "It fails if the fault is there."
    )
    return [f'"""Run this with python or pytest. {usage}"""', "", *comment(title)]
