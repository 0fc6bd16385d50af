"""Builds the table of findings by release from reports, and writes it as text and as Markdown."""

import re
from pathlib import Path
from typing import Any

from ..errors import printable
from ..known import EFFECTS
from .page import LEGEND, MARKS, Cell, Table
from .text import replay_command


def finding_cell(report: dict[str, Any], finding: dict[str, Any], folder: Path) -> Cell:
    path = folder / finding["case"]
    return Cell(
        "known" if finding["allowed"] else "finding",
        f"{finding['kind']} at {finding['signature']}",
        finding["description"],
        finding["message"] + (f"\non the base: {finding['on_base']}" if finding["on_base"] else ""),
        finding["picture"],
        replay_command(path, report["target"]["spec"], report["device"]),
        path.read_text(encoding="utf-8"),
    )


def _gravity(finding: dict[str, Any]) -> tuple[object, ...]:
    """What fails the run comes first, then the known findings by effect. Of one fault, the smallest case."""
    effect = list(EFFECTS).index(finding["effect"]) if finding["known"] else -1
    return finding["allowed"], effect, finding["known"] or "", len("".join(finding["description"]))


def add_report(table: Table, column: str, report: dict[str, Any], folder: Path) -> None:
    """A row for each fault, with its smallest case, and one for each property that could not be tested."""
    for finding in sorted(report["findings"], key=_gravity):
        row = finding["known"] or f"{finding['kind']} at {finding['signature']}"
        if finding["standing"] in ("regression", "changed") or (finding["allowed"] and not finding["known"]):
            row = f"{finding['standing']}: {row}"
        table.rows.setdefault(row, {}).setdefault(column, finding_cell(report, finding, folder))
    for entry in report["properties"]:
        if entry["error"]:
            table.rows.setdefault(entry["name"], {})[column] = Cell("error", entry["error"])


def as_text(table: Table) -> str:
    """Release names run downwards, to keep twenty of them within a terminal's width."""
    width, height = max(map(len, table.rows), default=0), max(map(len, table.columns), default=0)
    names = [column.rjust(height) for column in table.columns]
    lines = [" " * width + "".join(f"  {name[line]}" for name in names) for line in range(height)]
    lines += [
        row.ljust(width) + "".join(f"  {MARKS[c.verdict]}" for c in table.cells(row)) for row in table.rows
    ]
    return "\n".join(map(printable, [*lines, "", LEGEND, *table.notes]))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", printable(text))


def as_markdown(table: Table) -> str:
    lines = [["", *map(markdown_text, table.columns)], ["---", *[":-:"] * len(table.columns)]]
    lines += [[markdown_text(row), *(MARKS[cell.verdict] for cell in table.cells(row))] for row in table.rows]
    notes = "".join(f"{markdown_text(note)}\n\n" for note in table.notes)
    return notes + "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{LEGEND}\n"
