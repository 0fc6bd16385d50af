"""Show findings by release."""

import argparse
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from packaging.version import Version

from ..cases import limits
from ..cases.inputs import BadInput
from ..harness import errors, interrupts, known, targets
from ..harness.reports import columns, ownership, page, tables
from ..harness.reports.disk import write_together
from ..harness.reports.folder import ReportFolder
from ..harness.search import profiles
from . import flags

# Each job imports its own SGLang, at about 1 GB.
_MOST_JOBS = 4


def _release(text: str) -> Version:
    if (version := targets.as_release(text)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a release")
    return version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="first", metavar="RELEASE", type=_release, default=targets.OLDEST)
    parser.add_argument("--to", dest="last", metavar="RELEASE", type=_release, default=targets.PINNED)
    about = "saved cases, or folders of them (default: the pinned cases of the known findings)"
    parser.add_argument("cases", metavar="CASE", nargs="*", type=Path, help=about)
    on_a_cpu = [name for name in profiles.PROFILES if name != "gpu"]
    parser.add_argument(
        "--profile", choices=on_a_cpu, help="run this profile on each release, in place of cases"
    )
    parser.add_argument("-k", metavar="EXPR", dest="properties", help="with a profile, only these properties")
    parser.add_argument("--seed", type=int, help="for the profile")
    parser.add_argument(
        "-n", metavar="JOBS", dest="jobs", type=int, help="releases at a time (default: cores, up to 4)"
    )
    flags.add_report_dir(parser)
    flags.add_known(parser)


def _saved_cases(paths: list[Path]) -> dict[str, columns.Row]:
    rows = {}
    for path in paths:
        folder = path / "cases" if (path / "cases").is_dir() else path
        found = sorted(folder.glob("*.json")) if path.is_dir() else [path]
        if not found:
            raise BadInput(f"{path} holds no case file")
        for file in found:
            rows[str(file) if file.stem in rows else file.stem] = columns.Row([limits.load_runnable(file)])
    return rows


def _column_maker(
    arguments: argparse.Namespace, entries: known.KnownFindings, folder: ReportFolder, stop: threading.Event
) -> columns.Maker:
    if arguments.profile or arguments.properties:
        if arguments.cases:
            raise BadInput("give saved cases or a profile, not both")
        given = {
            "--profile": arguments.profile or "smoke",
            "-k": arguments.properties,
            "--seed": arguments.seed,
        }
        options = [f"{flag}={value}" for flag, value in given.items() if value is not None]
        return columns.of_a_profile([*options, f"--known={arguments.known}"], folder, stop)
    rows = _saved_cases(arguments.cases) or {
        entry.id: columns.Row(entries.pinned[entry.id], entry) for entry in entries.entries
    }
    return columns.of_cases(rows, entries, folder, stop)


def _table(
    releases: list[Version],
    done: dict[Version, dict[str, page.Cell]],
    ending: str,
    entries: known.KnownFindings,
) -> page.Table:
    table = page.Table("SGLang LoRA findings by release", [str(version) for version in releases])
    for version in releases:
        if version not in done:
            table.gaps[str(version)] = page.Cell("interrupted")
        elif columns.WHOLE_RUN in done[version]:
            table.gaps[str(version)] = done[version][columns.WHOLE_RUN]
        for row, cell in done.get(version, {}).items():
            table.rows.setdefault(row, {})[str(version)] = cell
    gravity = {entry.id: list(known.EFFECTS).index(entry.effect) for entry in entries.entries}
    table.rows = {row: table.rows[row] for row in sorted(table.rows, key=lambda r: (gravity.get(r, -1), r))}
    if len(done) < len(releases):
        table.notes.append(f"Not finished: {ending}. {len(done)} of {len(releases)} releases are tested.")
    return table


def _publish(table: page.Table, folder: Path) -> None:
    pages = {"matrix.html": page.as_html(table), "matrix.md": tables.as_markdown(table)}
    encoded = {folder / name: text.encode(errors="backslashreplace") for name, text in pages.items()}
    write_together({path: ownership.sealed(content) for path, content in encoded.items()})


def _show(done: dict[Version, dict[str, page.Cell]], table: page.Table, folder: Path) -> None:
    print(f"{tables.as_text(table)}\n")
    for version in sorted(done):
        for row, cell in done[version].items():
            if cell.verdict == "error":
                print(errors.one_line(f"could not test {row} on {version}: {cell.heading}"))
    print(errors.printable(f"Written: {folder / 'matrix.html'}, {folder / 'matrix.md'}"))


def _exit_code(table: page.Table) -> int:
    verdicts = {cell.verdict for row in table.rows for cell in table.cells(row)}
    if "finding" in verdicts:
        return errors.FINDING
    if "error" in verdicts or (verdicts and verdicts <= {"absent", "refused"}):
        return errors.CANNOT_TEST
    return errors.CONFORMS


def execute(arguments: argparse.Namespace) -> int:
    if arguments.first > arguments.last:
        raise BadInput(f"--from {arguments.first} comes after --to {arguments.last}")
    if arguments.jobs is not None and arguments.jobs < 1:
        raise BadInput("-n must be at least 1")
    folder, stop = ReportFolder(arguments.report_dir), threading.Event()
    entries = known.load(arguments.known)
    make_column = _column_maker(arguments, entries, folder, stop)
    releases = targets.releases_between(arguments.first, arguments.last)
    done: dict[Version, dict[str, page.Cell]] = {}
    ending = "the run is still going, or was killed"
    pool = ThreadPoolExecutor(arguments.jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS))
    with folder.taken_over(ownership.OF_A_MATRIX):
        try:
            _publish(_table(releases, done, ending, entries), folder.path)
            running = {pool.submit(make_column, version): version for version in releases}
            for future in as_completed(running):
                done[running[future]] = future.result()
                _publish(_table(releases, done, ending, entries), folder.path)
                print(f"[{len(done)}/{len(releases)}] {running[future]}", file=sys.stderr)
        except BaseException as error:
            ending = errors.cause_of(error)
            raise
        finally:
            interrupts.hold()
            stop.set()
            pool.shutdown(cancel_futures=True)
            # The releases that were finished are kept, whatever ended the run.
            table = _table(releases, done, ending, entries)
            _publish(table, folder.path)
            if done:
                _show(done, table, folder.path)
    return _exit_code(table)
