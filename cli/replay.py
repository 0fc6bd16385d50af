"""Run one saved case. Any finding, known or not, exits 1."""

import argparse
import contextlib
from pathlib import Path

from ..cases import limits
from ..cases.inputs import BadInput
from ..cases.through_engine import through_engine
from ..cases.types import Case
from ..cases.wording import describe, listed
from ..harness import errors, known, targets
from ..harness.evaluate import evaluator
from ..harness.reports import text
from ..harness.reports.folder import ReportFolder, Run
from ..harness.search.results import of_one_case
from ..harness.workers import gpus, sanitizer
from ..harness.workers.messages import Hello, Watching
from . import flags

_EXIT_CODES = {"pass": errors.CONFORMS, "finding": errors.FINDING}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE.json", type=Path)
    flags.add_sglang(parser)
    flags.add_device(parser)
    about = "through what ranks on GPUs talk"
    parser.add_argument("--collectives", choices=("nccl", "gloo"), default="nccl", help=about)
    parser.add_argument("--sanitize", action="store_true", help="run under NVIDIA's compute-sanitizer")
    parser.add_argument("--trace", action="store_true", help="show SGLang's traceback, if there is one")
    parser.add_argument("--engine", action="store_true", help="run the case through SGLang's whole engine")
    about = "show SGLang's output and logs, and stop in pdb at a breakpoint() or a crash"
    parser.add_argument("--debug", action="store_true", help=about)
    about = "with --debug, the one rank that stops (default: the first to get there)"
    parser.add_argument("--rank", metavar="N", type=int, help=about)
    flags.add_report_dir(parser, default=None)
    flags.add_known(parser)


def _watching(arguments: argparse.Namespace, case: Case) -> Watching:
    if arguments.rank is not None:
        if not arguments.debug:
            raise BadInput("--rank needs --debug")
        if arguments.rank not in (ranks := limits.ranks_of(case)):
            raise BadInput(
                f"--rank {arguments.rank}: the case runs the ranks {listed(list(map(str, ranks)))}"
            )
    return Watching(arguments.debug, arguments.debug, arguments.rank)


def _replay(arguments: argparse.Namespace, run: Run) -> list[str]:
    """Fills in `run`, and returns what to print."""
    case = limits.load_runnable(arguments.case, run.device)
    entries = known.load(arguments.known)
    device = run.device
    if arguments.engine:
        case = through_engine(case)
    run.known = entries
    run.seed = getattr(case, "seed", 0)
    if arguments.sanitize and device != "cuda":
        raise BadInput("--sanitize needs --device cuda; on a CPU every access is checked anyway")
    if device == "cuda":
        gpus.visible()
    run.target = target = targets.resolve(arguments.sglang)
    watching = _watching(arguments, case)
    with (
        sanitizer.watching(arguments.sanitize) as watch,
        evaluator(
            target, device, watch.launcher, watching, Hello(collectives=arguments.collectives)
        ) as judge,
    ):
        # A confirmation or a control would stop at every breakpoint again.
        outcome = watch.added_to(judge.once(case) if arguments.debug else judge.confirmed(case))
        result = of_one_case(
            "replay", case, outcome, lambda found: entries.first_id(case, found, target.version)
        )
        if outcome.verdict != "error":
            result.environment = judge.environment()
    run.results = [result]
    run.exit_code = _EXIT_CODES.get(outcome.verdict, errors.CANNOT_TEST)
    if not outcome.failures:
        lines = [f"{outcome.verdict.upper()}  {target.name}  {device}", *describe(case)]
        if outcome.reason:
            lines.append(errors.one_line(outcome.reason))
        if arguments.trace:
            lines += outcome.trace.splitlines()
        if outcome.drift and outcome.verdict == "pass":
            lines.append(text.drift(outcome.drift))
        return [errors.paragraph(lines)]
    shown = []
    for found in outcome.failures:
        alike = [entry for entry in entries.entries if entry.resembles(case, found)]
        alike = [entry for entry in alike if entry.covers(case, found)] or alike
        notes = [line for entry in alike for line in text.about(entry, target)]
        if arguments.trace:
            notes += found.trace.splitlines()
        shown.append(text.finding(case, found, target, device, notes))
    return shown


def execute(arguments: argparse.Namespace) -> int:
    run, folder = Run(arguments.sglang, arguments.device, 0, "replay"), arguments.report_dir
    with ReportFolder(folder).reporting(run) if folder else contextlib.nullcontext():
        print(*_replay(arguments, run), sep="\n")
    assert run.exit_code is not None
    return run.exit_code
