"""One self-contained HTML page of findings by release."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --bad: #c62828; --known: #b26a00; --good: #2e7d32; }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; }
th, td { border: 1px solid var(--line); padding: .25rem .45rem; text-align: center; white-space: nowrap; }
thead th { font-size: .8rem; vertical-align: bottom; }
thead span { writing-mode: vertical-rl; rotate: 180deg; }
tbody th { text-align: left; font-weight: 500; position: sticky; left: 0; background: Canvas; }
td a { display: block; color: white; text-decoration: none; }
td.finding { background: var(--bad); } td.known { background: var(--known); }
td.other { background: #6b7280; } td.pass { color: var(--good); } td.error { color: var(--bad); font-weight: bold; }
.note { overflow-wrap: anywhere; } h1 + .note { font-weight: bold; }
td.absent, td.refused, td.interrupted, .legend { color: gray; }
section { display: none; position: fixed; inset: 8vh 8vw auto; max-height: 80vh; overflow: auto; padding: 0 1.5rem 1rem;
  background: Canvas; border: 1px solid var(--line); border-radius: 8px; box-shadow: 0 0 0 100vmax #0007; }
section:target { display: block; }
.close { float: right; margin-top: 1.2rem; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8881; padding: .6rem; }
pre.command { user-select: all; }
svg { max-width: 100%; } rect { fill: #8883; } rect.wrong { fill: var(--bad); }
"""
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


def picture(rows: Sequence[str]) -> str:
    if not rows:
        return ""
    boxes = "".join(
        f'<rect x="{10 * x}" y="{10 * y}" width="9" height="9" class="{"wrong" if mark == "x" else "right"}"/>'
        for y, row in enumerate(rows)
        for x, mark in enumerate(row)
    )
    width, height = 10 * len(rows[0]), 10 * len(rows)
    size = f'width="{min(2 * width, 960)}" viewBox="0 0 {width} {height}"'
    caption = "Where the output differs, in red: a row for each token, and its values from left to right."
    return f'<p>{caption}</p><svg role="img" aria-label="{caption}" {size}>{boxes}</svg>'


def _panel(name: str, where: str, cell: Cell) -> str:
    return (
        f'<section id="{name}"><a class="close" href="#-">Close</a>'
        f"<h2>{escape(where)}</h2><h3>{escape(cell.heading)}</h3>"
        f"<pre>{escape(chr(10).join(cell.description))}</pre><pre>{escape(cell.message)}</pre>{picture(cell.picture)}"
        f'<p>Replay it:</p><pre class="command">{escape(cell.replay)}</pre>'
        f"<details><summary>The case file</summary><pre>{escape(cell.case_text)}</pre></details></section>"
    )


def as_html(table: Table) -> str:
    panels, body = list[str](), []
    for row in table.rows:
        cells = []
        for column, cell in zip(table.columns, table.cells(row), strict=True):
            mark = MARKS[cell.verdict]
            if cell.replay:
                name = f"case-{len(panels)}"
                panels.append(_panel(name, f"{row} on {column}", cell))
                mark = f'<a href="#{name}">{mark}</a>'
            cells.append(
                f'<td class="{cell.verdict}" title="{escape(cell.heading or cell.verdict)}">{mark}</td>'
            )
        body.append(f'<tr><th scope="row">{escape(row)}</th>{"".join(cells)}</tr>')
    head = "".join(f'<th scope="col"><span>{escape(column)}</span></th>' for column in ("", *table.columns))
    notes = "".join(f'<p class="note">{escape(note)}</p>' for note in table.notes)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(table.title)}</title><style>{_STYLE}</style><h1>{escape(table.title)}</h1>{notes}"
        f'<p class="legend">{LEGEND}. A coloured cell opens its smallest case.</p>'
        f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{"".join(body)}</tbody></table></div>'
        f"{''.join(panels)}</html>\n"
    )
