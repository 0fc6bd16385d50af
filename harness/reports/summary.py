"""What a run prints at its end. The verdict and what the target changed come first."""

import textwrap
from collections.abc import Iterator

from ...cases import files
from ...cases.types import Case
from .. import errors
from ..search.results import Finding
from . import changes, text
from .folder import ReportFolder, Run
from .story import Story

_FIRST_TO_LAST = ("regression", "new", "changed", "inherited", "known")
_MOST_STRETCHES = 30


def _way_to_replay(case: Case, run: Run, folder: ReportFolder) -> str:
    assert run.target
    try:
        flags = run.server.replay_flags if run.server else ()
        return text.replay_command(folder.path / folder.save(case), run.target.spec, run.device, flags)
    except errors.CannotTest:
        return f"the case cannot be saved, so here is its file: {files.as_one_line(case)}"


def _in_full(fault: list[Finding], run: Run, folder: ReportFolder) -> str:
    assert run.target
    finding, *others = fault
    ran = [(one.file, one.line) for number in finding.statements if (one := run.change.statements[number])]
    also_in = [result.name for result in run.results if any(other in result.findings for other in others)]
    notes = [*text.against_the_base(finding), *text.blame(ran, finding.suspects, also_in)]
    if entry := run.known.entry(finding.known):
        notes += text.about(entry, run.target) if run.server else ()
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


def _unreached(story: Story, verbose: bool) -> Iterator[str]:
    stretches = story.unreached
    shown = stretches if verbose else stretches[:_MOST_STRETCHES]
    yield from (errors.printable(f"not run: {stretch}") for stretch in shown)
    if len(shown) < len(stretches):
        yield f"not run: {len(stretches) - len(shown)} more places, which -v and the report show"


def _gravity(finding: Finding) -> tuple[int, int]:
    """Silent faults first."""
    return finding.failure.is_stop + 2 * (finding.failure.kind == "refusal"), _FIRST_TO_LAST.index(
        finding.standing
    )


def lines(run: Run, folder: ReportFolder, verbose: bool = False) -> Iterator[str]:
    """With `verbose`, also every property, and each known finding's summary and case."""
    results = run.results
    faults = sorted(changes.faults(results), key=lambda fault: _gravity(fault[0]))
    inherited = [fault for fault in faults if fault[0].is_allowed and not fault[0].known]
    yield errors.printable(" ".join(filter(None, (run.verdict, run.base_note()))))
    yield from map(errors.one_line, (*changes.notes(results), *run.server_notes()))
    if run.is_idle:
        return
    yield ""
    yield from (_in_full(fault, run, folder) for fault in faults if not fault[0].is_allowed)
    yield from (errors.one_line(f"{r.name} fails: {r.assertion}") for r in results if r.assertion)
    yield from _unreached(folder.story, verbose) if folder.story else ()
    if verbose:
        yield from (_in_full(fault, run, folder) for fault in inherited)
    elif inherited:
        yield f"{changes.counted(len(inherited), 'inherited fault')} not on record, which -v and the report show"
    yield from _on_record([first for first, *_ in faults], run, folder, verbose)
    if verbose:
        yield from text.table(results)
    for cause in dict.fromkeys(result.error for result in results if result.error and not result.lost):
        yield f"could not test: {errors.one_line(cause)}"
    for file, functions in folder.story.never_entered.items() if folder.story else ():
        yield errors.printable(f"never entered, in {file}: {', '.join(functions)}")
    if run.unfinished:
        yield f"{changes.counted(len(run.unfinished), 'property', 'properties')} did not finish"
    if not any(result.outcomes.keys() & {"pass", "finding"} for result in results):
        yield "nothing was checked"
    kernel_cases, where = sum(r.kernel_cases for r in results), str(folder.path / "report.html")
    work = (
        f"{run.server.requests} requests were sent"
        if run.server
        else f"{kernel_cases} launched Triton kernels"
    )
    yield f"{changes.cases_line(results)} {work}. Report: {errors.printable(where)}"
