"""One self-contained HTML page of findings by release."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
MARKS = {
    "finding": "X",
    "known": "k",
    "pass": ".",
    "refused": "r",
    "absent": "-",
    "error": "E",
    "other": "o",
    "interrupted": "?",
}
LEGEND = (
    "X finding, k known finding, . not found, o fails in another way, r refused, - absent, E could not test, "
    "? not finished"
)


@dataclass(frozen=True)
class Cell:
    verdict: str
    heading: str = ""
    description: Sequence[str] = ()
    message: str = ""
    picture: Sequence[str] = ()
    replay: str = ""
    case_text: str = ""


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: dict[str, dict[str, Cell]] = field(default_factory=dict)
    # How the run ended, in sentences that stand above the table.
    notes: list[str] = field(default_factory=list)
    # For a column that was not tested whole: what its missing cells say, in place of "not found".
    gaps: dict[str, Cell] = field(default_factory=dict)

    def cells(self, row: str) -> list[Cell]:
        return [self.rows[row].get(column) or self.gaps.get(column, Cell("pass")) for column in self.columns]


def as_html(table: Table) -> str:
    return PAGES.get_template("matrix.html").render(table=table, marks=MARKS, legend=LEGEND)
