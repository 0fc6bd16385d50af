"""What a run prints at its end. The verdict and what the target changed come first."""

import textwrap
from collections.abc import Iterator

from ...cases import files
from ...cases.types import Case
from .. import errors
from ..search.results import Finding
from . import changes, text
from .folder import ReportFolder, Run

_FIRST_TO_LAST = ("regression", "new", "changed", "inherited", "known")


def _way_to_replay(case: Case, run: Run, folder: ReportFolder) -> str:
    assert run.target
    try:
        return text.replay_command(folder.path / folder.save(case), run.target.spec, run.device)
    except errors.CannotTest:
        return f"the case cannot be saved, so here is its file: {files.as_one_line(case)}"


def _in_full(finding: Finding, run: Run, folder: ReportFolder) -> str:
    assert run.target
    notes = text.against_the_base(finding)
    if not finding.confirmed:
        notes.append("not yet confirmed in a fresh worker")
    notes.append(f"replay: {_way_to_replay(finding.case, run, folder)}")
    return text.finding(finding.case, finding.failure, run.target, run.device, notes) + "\n"


def _on_record(findings: list[Finding], run: Run, folder: ReportFolder, verbose: bool) -> Iterator[str]:
    summaries = {entry.id: entry.summary for entry in run.known.entries}
    cases = {finding.known: finding.case for finding in findings}
    for effect, ids in changes.by_effect(run.results, run.known).items():
        heading = f"{changes.counted(len(ids), 'known finding')}, {effect}:"
        if not verbose:
            yield textwrap.fill(
                errors.printable(f"{heading} {', '.join(ids)}"),
                110,
                subsequent_indent="  ",
                break_on_hyphens=False,
            )
            continue
        yield heading
        for name in ids:
            case = cases.get(name) or run.known.pinned[name][0]
            yield errors.paragraph([f"known: {name}: {summaries[name]}", _way_to_replay(case, run, folder)])


def _gravity(finding: Finding) -> tuple[int, int]:
    """Silent faults first."""
    return finding.failure.is_stop + 2 * (finding.failure.kind == "refusal"), _FIRST_TO_LAST.index(
        finding.standing
    )


def lines(run: Run, folder: ReportFolder, verbose: bool = False) -> Iterator[str]:
    """With `verbose`, also every property, and each known finding's summary and case."""
    results = run.results
    findings = sorted(changes.distinct_findings(results), key=_gravity)
    yield errors.printable(" ".join(filter(None, (run.verdict, run.base_note()))))
    yield from map(errors.one_line, changes.lost_and_fixed(results))
    yield ""
    yield from (_in_full(finding, run, folder) for finding in findings if not finding.is_allowed)
    yield from (errors.one_line(f"{r.name} fails: {r.assertion}") for r in results if r.assertion)
    yield from (_in_full(f, run, folder) for f in findings if f.is_allowed and not f.known)
    yield from _on_record(findings, run, folder, verbose)
    if verbose:
        yield from text.table(results)
    for cause in dict.fromkeys(result.error for result in results if result.error and not result.lost):
        yield f"could not test: {errors.one_line(cause)}"
    if run.unfinished:
        yield f"{changes.counted(len(run.unfinished), 'property', 'properties')} did not finish"
    if not any(result.outcomes.keys() & {"pass", "finding"} for result in results):
        yield "nothing was checked"
    kernel_cases, where = sum(r.kernel_cases for r in results), str(folder.path / "report.html")
    yield f"{changes.cases_line(results)} {kernel_cases} launched Triton kernels. Report: {errors.printable(where)}"
