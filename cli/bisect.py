"""Find the release or commit where a case starts or stops failing."""

import argparse
import tempfile
from pathlib import Path

from ..cases import files, limits
from ..cases.inputs import BadInput
from ..cases.types import Case
from ..cases.wording import describe
from ..harness import errors, suite
from ..harness.bisection.commits import Commits
from ..harness.bisection.releases import Releases
from ..harness.bisection.tester import Conclusion, Mark, Tester, classify, outcomes, telling_fault
from ..harness.errors import say
from ..harness.reports.folder import ReportFolder
from . import flags

_MOST_FILES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--good", metavar="A", required=True, help="where the case passes")
    parser.add_argument("--bad", metavar="B", required=True, help="where it fails; may be the older end")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--case", metavar="FILE", type=Path, help="a saved case")
    what.add_argument(
        "-k", metavar="EXPR", dest="properties", help="search the bad end with these properties"
    )
    parser.add_argument(
        "--repo", metavar="PATH", type=Path, help="A and B are revisions of this git repository"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the search with -k")
    flags.add_report_dir(parser)


def _findings_at_bad_end(history: Commits | Releases, options: list[str]) -> list[Case]:
    """New findings come before known ones."""
    with history.bad.checked_out() as target, tempfile.TemporaryDirectory() as folder:
        report = suite.report_of([f"--sglang={target.spec}", "--base=none", *options], Path(folder))
        if all(entry["verdict"] == "error" and not entry["effective"] for entry in report["properties"]):
            raise errors.CannotTest(f"cannot test the bad end: {report['properties'][0]['error']}")
        ranked = sorted(report["findings"], key=lambda finding: bool(finding["known"]))
        return list(dict.fromkeys(files.load(Path(folder, finding["case"])) for finding in ranked))


def _settle_on(history: Commits | Releases, tester: Tester, cases: list[Case]) -> Exception | None:
    """Takes the first case that tells the ends apart. Returns why there is none."""
    at_bad, at_good = outcomes(history.bad, cases), outcomes(history.good, cases)
    for case, bad, good in zip(cases, at_bad, at_good, strict=True):
        if fault := telling_fault(bad, good):
            progress = tester.progress
            progress.case, progress.fault = case, fault.key
            progress.beside = [found.key for found in good.faults]
            tester.note(history.bad, Mark("bad"))
            tester.note(history.good, Mark("good"))
            return None
    bad, good = at_bad[0], at_good[0]
    if bad.verdict == "pass" and good.verdict == "pass":
        return BadInput("the ends do not differ: the case passes on both")
    if bad.verdict == "pass" and good.failures:
        return BadInput("the case passes on the bad end and fails on the good one; swap --good and --bad")
    if not bad.failures:
        end, outcome = ("good", good) if bad.verdict == "pass" else ("bad", bad)
        return errors.CannotTest(f"cannot use the {end} end: {outcome.verdict}: {outcome.reason}")
    answer = classify(good, bad.failures[0].key, [])
    if answer.state == "bad":
        return BadInput("the ends do not differ: both fail with {} at {}".format(*bad.failures[0].key))
    return errors.CannotTest(f"cannot use the good end: {answer.reason}")


def _search_for_a_case(
    history: Commits | Releases, tester: Tester, arguments: argparse.Namespace
) -> Exception | None:
    obstacle: Exception | None = BadInput("the ends do not differ: the search finds nothing on the bad end")
    # A short search is enough for most faults.
    for scale in (0.1, 1):
        say(f"searching {history.bad.label} for a finding")
        options = [f"-k={arguments.properties}", f"--seed={arguments.seed}", f"--scale={scale}"]
        cases = _findings_at_bad_end(history, options)
        if cases and not (obstacle := _settle_on(history, tester, cases)):
            break
    return obstacle


def _tell(conclusion: Conclusion, tester: Tester, unit: str) -> int:
    change = "fixed" if conclusion.is_fix else "broken"
    say()
    if len(conclusion.candidates) > 1:
        say(f"Skipped {unit}s leave a range. The case was {change} by one of:")
        for revision in conclusion.candidates:
            say(f"  {revision.label}")
            if (answer := tester.progress.answers.get(revision.id)) and answer.reason:
                say(f"    skipped: {answer.reason}")
        return errors.CANNOT_TEST
    (found,) = conclusion.candidates
    if unit == "release":
        say(f"{change} in release {found.label}")
        return errors.CONFORMS
    say("files touched:", *conclusion.files[:_MOST_FILES])
    if len(conclusion.files) > _MOST_FILES:
        say(f"  and {len(conclusion.files) - _MOST_FILES} more")
    say(f"{change} by commit {found.id} {found.label.partition(' ')[2]}")
    return errors.CONFORMS


def execute(arguments: argparse.Namespace) -> int:
    case = arguments.case and limits.load_runnable(arguments.case)
    ends = (arguments.good, arguments.bad)
    history = Commits(arguments.repo, *ends) if arguments.repo else Releases(*ends)
    if history.good.id == history.bad.id:
        raise BadInput("the ends do not differ: --good and --bad are the same revision")
    folder = ReportFolder(arguments.report_dir)
    if not case:
        folder.create()
    subject = files.case_id(case) if case else [arguments.properties, arguments.seed]
    tester = Tester([history.good.id, history.bad.id, subject], say)
    if tester.progress.case is None:
        if case:
            say("checking both ends")
        if (
            obstacle := _settle_on(history, tester, [case])
            if case
            else _search_for_a_case(history, tester, arguments)
        ):
            raise obstacle
    assert tester.progress.case and tester.progress.fault
    path = arguments.case or folder.path / folder.save(tester.progress.case)
    say("bisecting {} at {}, in {}".format(*tester.progress.fault, path), *describe(tester.progress.case))
    conclusion = history.search(tester)
    tester.forget()
    return _tell(conclusion, tester, "commit" if arguments.repo else "release")
