"""Run one saved case. Any finding, known or not, exits 1."""

import argparse
from pathlib import Path

from ..harness import errors, gpus, known, sanitizer, targets
from ..harness.evaluate import evaluator
from ..harness.reports import text
from ..harness.reports.folder import ReportFolder, Run
from ..harness.results import of_one_case
from ..strategies.cases import files
from ..strategies.cases.inputs import BadInput
from ..strategies.cases.wording import describe
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE.json", type=Path)
    flags.add_sglang(parser)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--sanitize", action="store_true", help="run under NVIDIA's compute-sanitizer")
    parser.add_argument("--trace", action="store_true", help="show SGLang's traceback, if there is one")
    flags.add_report_dir(parser, default=None)
    flags.add_known(parser)


def execute(arguments: argparse.Namespace) -> int:
    case, entries, device = files.load(arguments.case), known.load(arguments.known), arguments.device
    if arguments.sanitize and device != "cuda":
        raise BadInput("--sanitize needs --device cuda; on a CPU every access is checked anyway")
    if device == "cuda":
        gpus.visible_count()
    target = targets.resolve(arguments.sglang)
    folder = ReportFolder(arguments.report_dir) if arguments.report_dir else None
    if folder:
        folder.create()
    with sanitizer.watching(arguments.sanitize) as watch, evaluator(target, device, watch.launcher) as judge:
        outcome = watch.added_to(judge.confirmed(case))
        environment = {} if outcome.verdict == "error" else judge.environment()
    if folder:
        result = of_one_case(
            "replay", case, outcome, lambda found: entries.first_id(case, found, target.version)
        )
        result.environment = environment
        folder.publish(Run(target, device, getattr(case, "seed", 0), "replay"), [result])
    for found in outcome.discrepancies:
        notes = [
            line
            for entry in entries.entries
            if entry.covers(case, found)
            for line in text.about(entry, target)
        ]
        print(text.finding(case, found, target, device, notes + found.trace.splitlines() * arguments.trace))
    if outcome.discrepancies:
        return errors.FINDING
    lines = [f"{outcome.verdict.upper()}  {target.name}  {device}", *describe(case)]
    lines += [errors.one_line(outcome.reason)] * bool(
        outcome.reason
    ) + outcome.trace.splitlines() * arguments.trace
    if outcome.drift and outcome.verdict == "pass":
        lines.append(text.drift(outcome.drift))
    print(errors.printable("\n  ".join(lines)))
    return errors.CONFORMS if outcome.verdict == "pass" else errors.CANNOT_TEST
