"""What a run prints at its end."""

from collections.abc import Iterator

from ...cases import files
from ...cases.types import Case
from .. import errors
from ..known import KnownFindings
from . import text
from .folder import ReportFolder, Run


def _way_to_replay(case: Case, run: Run, folder: ReportFolder) -> str:
    assert run.target
    try:
        return text.replay_command(folder.path / folder.save(case), run.target.spec, run.device)
    except errors.CannotTest:
        return f"the case cannot be saved, so here is its file: {files.as_one_line(case)}"


def _findings(run: Run, known: KnownFindings, folder: ReportFolder) -> list[str]:
    """A known finding takes two lines. A new one is shown once, however many properties met it."""
    assert run.target
    summaries = {entry.id: entry.summary for entry in known.entries}
    on_record, new = dict[str, str](), dict[object, str]()
    for finding in (finding for result in run.results for finding in result.findings):
        replay = _way_to_replay(finding.case, run, folder)
        if finding.known:
            on_record[finding.known] = errors.paragraph(
                [f"known: {finding.known}: {summaries[finding.known]}", replay]
            )
            continue
        notes = [] if finding.confirmed else ["not yet confirmed in a fresh worker"]
        shown = text.finding(
            finding.case, finding.failure, run.target, run.device, [*notes, f"replay: {replay}"]
        )
        new[finding.case, finding.failure.key] = "\n" + shown
    return [on_record[name] for name in sorted(on_record)] + list(new.values())


def lines(run: Run, known: KnownFindings, folder: ReportFolder) -> Iterator[str]:
    results = run.results
    yield from text.table(results)
    yield ""
    yield from _findings(run, known, folder)
    for name in sorted({name for result in results for name in result.fixed}):
        yield f"fixed: {errors.printable(name)} no longer fails here, and excuses nothing"
    for cause in dict.fromkeys(result.error for result in results if result.error):
        yield f"could not test: {errors.one_line(cause)}"
    if run.unfinished:
        yield text.unfinished(len(run.unfinished))
    if not any(result.outcomes.keys() & {"pass", "finding"} for result in results):
        yield "nothing was checked"
    cases, kernel_cases = sum(r.cases for r in results), sum(r.kernel_cases for r in results)
    where = errors.printable(str(folder.path / "report.json"))
    yield ""
    yield f"{cases} cases, {kernel_cases} of them launching Triton kernels. Report: {where}"
