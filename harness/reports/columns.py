"""One release's column of the matrix, from saved cases or from a profile."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from packaging.version import Version

from ...cases import files
from ...cases.inputs import BadInput
from ...cases.types import Case
from ...cases.wording import describe
from .. import suite, targets
from ..errors import CannotTest
from ..evaluate import Evaluator, evaluator
from ..known import Entry, KnownFindings
from . import tables
from .folder import ReportFolder
from .page import Cell, Table
from .text import replay_command

Maker = Callable[[Version], dict[str, Cell]]
WHOLE_RUN = "the whole run"
_MOST_TELLING_FIRST = ("finding", "known", "error", "pass", "other", "refused", "absent")


@dataclass(frozen=True)
class Row:
    cases: list[Case]
    # If the row stands for a known finding, a case that fails in another way says nothing about it.
    entry: Entry | None = None


def _cell(case: Case, row: Row, known: KnownFindings, judge: Evaluator, folder: ReportFolder) -> Cell:
    outcome, target = judge.confirmed(case), judge.target
    # An entry's fault may be a refusal.
    own = (
        [found for found in outcome.faults if row.entry.covers(case, found)]
        if row.entry
        else outcome.failures
    )
    if not (own or outcome.failures):
        return Cell(outcome.verdict, outcome.reason)
    new = [found for found in own if not known.first_id(case, found, target.version)]
    found = (new or own or outcome.failures)[0]
    return Cell(
        "finding" if new else "known" if own else "other",
        f"{found.kind} at {found.signature}",
        describe(case),
        found.message,
        found.picture,
        replay_command(folder.path / folder.save(case), target.spec),
        files.dumps(case).decode(),
    )


def of_cases(
    rows: dict[str, Row], known: KnownFindings, folder: ReportFolder, stop: threading.Event
) -> Maker:
    def telling_cell(row: Row, judge: Evaluator) -> Cell:
        cells = []
        for case in row.cases:
            if stop.is_set():
                raise KeyboardInterrupt
            cells.append(_cell(case, row, known, judge, folder))
            if cells[-1].verdict in ("finding", "known"):
                break
        return min(cells, key=lambda cell: _MOST_TELLING_FIRST.index(cell.verdict))

    def make(version: Version) -> dict[str, Cell]:
        try:
            with evaluator(targets.resolve(str(version))) as judge:
                return {name: telling_cell(row, judge) for name, row in rows.items()}
        except (CannotTest, BadInput) as error:
            return dict.fromkeys(rows, Cell("error", str(error)))

    return make


def of_a_profile(options: list[str], folder: ReportFolder, stop: threading.Event) -> Maker:
    def make(version: Version) -> dict[str, Cell]:
        column, home = str(version), folder.path / str(version)
        try:
            report = suite.report_of([f"--sglang={version}", "--base=none", "-n0", *options], home, stop)
        except CannotTest as error:
            return {WHOLE_RUN: Cell("error", str(error))}
        table = Table("", [column])
        tables.add_report(table, column, report, home)
        found = {row: cells[column] for row, cells in table.rows.items()}
        if not any(entry["verdict"] in ("pass", "known", "finding") for entry in report["properties"]):
            first = report["properties"][0]
            found[WHOLE_RUN] = Cell(first["verdict"], first["error"] or next(iter(first["reasons"]), ""))
        return found

    return make
