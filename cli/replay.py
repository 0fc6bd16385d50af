"""Run one saved case. Any finding, known or not, exits 1."""

import argparse
import contextlib
from pathlib import Path

from ..cases import limits
from ..cases.inputs import BadInput
from ..cases.through_engine import through_engine
from ..cases.types import Case, ServerCase
from ..cases.wording import describe, listed
from ..harness import errors, known, targets
from ..harness.evaluate import evaluator
from ..harness.failures import Outcome
from ..harness.reports import text
from ..harness.reports.folder import ReportFolder, Run
from ..harness.search.results import of_one_case
from ..harness.server import options as of_a_server
from ..harness.server.client import MOST_REQUESTS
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
    of_a_server.add(parser.add_argument)


def _watching(arguments: argparse.Namespace, case: Case) -> Watching:
    if arguments.rank is not None:
        if not arguments.debug:
            raise BadInput("--rank needs --debug")
        if arguments.rank not in (ranks := limits.ranks_of(case)):
            raise BadInput(
                f"--rank {arguments.rank}: the case runs the ranks {listed(list(map(str, ranks)))}"
            )
    return Watching(arguments.debug, arguments.debug, arguments.rank)


def _unless_it_fails(case: Case, outcome: Outcome, run: Run, with_trace: bool) -> str:
    assert run.target
    lines = [f"{outcome.verdict.upper()}  {run.target.name}  {run.device}", *describe(case)]
    if outcome.reason:
        lines.append(errors.one_line(outcome.reason))
    if with_trace:
        lines += outcome.trace.splitlines()
    if outcome.drift and outcome.verdict == "pass":
        lines.append(text.drift(outcome.drift))
    return errors.paragraph(lines)


def _replay_on_a_server(
    arguments: argparse.Namespace, run: Run, options: of_a_server.ServerOptions
) -> list[str]:
    if arguments.sanitize or arguments.engine or arguments.debug or arguments.rank is not None:
        raise BadInput("--server takes no --sanitize, --engine, --debug or --rank")
    case = limits.load_runnable(arguments.case, run.device)
    assert isinstance(case, ServerCase)
    run.known, run.seed = known.load(arguments.known), case.seed
    errors.say(options.announcement(MOST_REQUESTS))
    # Imported here because it brings in torch, transformers and PEFT.
    from ..harness.server import search

    with search.connected(options, run.known, MOST_REQUESTS) as judge:
        run.target, run.server = judge.server.target, judge.server.survey
        outcome = judge.evaluate(case)
        result = of_one_case("replay", case, outcome, lambda _: None)
        result.findings = [search.as_finding(judge, case, outcome)] if outcome.failures else []
    run.results, run.exit_code = [result], _EXIT_CODES.get(outcome.verdict, errors.CANNOT_TEST)
    for finding in result.findings:
        notes = text.about(entry, run.target) if (entry := run.known.entry(finding.known)) else []
        return [text.finding(case, finding.failure, run.target, run.device, notes)]
    return [_unless_it_fails(case, outcome, run, with_trace=False)]


def _replay(arguments: argparse.Namespace, run: Run) -> list[str]:
    """Fills in `run`, and returns what to print."""
    if options := of_a_server.read(arguments):
        return _replay_on_a_server(arguments, run, options)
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
        return [_unless_it_fails(case, outcome, run, arguments.trace)]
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
    device = arguments.device if arguments.server is None else limits.ON_A_SERVER
    run, folder = Run(arguments.sglang, device, 0, "replay"), arguments.report_dir
    with ReportFolder(folder).reporting(run) if folder else contextlib.nullcontext():
        print(*_replay(arguments, run), sep="\n")
    assert run.exit_code is not None
    return run.exit_code
