"""Test a model config, adapters and server flags. Any finding, known or not, exits 1."""

import argparse
import dataclasses
from pathlib import Path

from ..cases.inputs import BadInput
from ..harness import errors, interrupts, known, targets
from ..harness.deployments import adapter_folder, launch, model_config, views
from ..harness.deployments.examination import Examination
from ..harness.deployments.ledger import NOT_CHECKED, Line
from ..harness.deployments.trials import Planner, layout_text
from ..harness.evaluate import evaluator
from ..harness.reports import text
from ..harness.reports.folder import ReportFolder, Run
from ..harness.search.results import PropertyResult
from . import flags

_MOST_NAMES = 12
_CONSEQUENCES = {
    "wrong-value": "the server will give wrong outputs, and say nothing",
    "dropped-weights": "the load will succeed, and these weights will do nothing",
    "wrong-shape": "a buffer has the wrong size, so the load will crash or lose rows",
    "wrong-state": "the server's books will go wrong",
    "out-of-bounds": "a kernel will reach outside its buffer, for wrong outputs or a crash",
    "crash": "the load or the first batch will crash",
    "hang": "the server will hang",
    "does-not-compile": "the first batch will fail to compile a kernel",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model MODEL [--adapter DIR ...] [options] [-- SERVER FLAGS]"
    parser.add_argument(
        "--model", required=True, help="a config.json, a folder that holds one, or a Hugging Face id"
    )
    about = "an adapter's folder; repeatable (default: adapters are generated)"
    parser.add_argument("--adapter", metavar="DIR", type=Path, action="append", default=[], help=about)
    flags.add_sglang(parser)
    parser.add_argument("--seed", type=int, default=0, help="for the generated batches and weights")
    flags.add_report_dir(parser)
    flags.add_known(parser)


def _say(*lines: str) -> None:
    print(errors.paragraph(lines), flush=True)


def _names(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _show_trial(name: str, result: PropertyResult) -> None:
    reason = result.error or next(iter(result.reasons), "")
    _say(f"  {result.verdict:<8} {name}" + (f": {errors.one_line(reason)}" if reason else ""))


def _show_launch(given: model_config.GivenModel, asked: launch.Launch, target: targets.Target) -> None:
    model = f"{given.model.family}, {len(given.model.layers)} layers"
    _say(f"{target.name}: {model}, {layout_text(asked.layout)}, {asked.server.backend}, {asked.server.dtype}")
    lists = {
        "flags used": asked.used,
        "flags ignored": asked.ignored,
        "not tested, and can matter": [*asked.untested, *given.untested],
    }
    for label, names in lists.items():
        if names:
            _say(f"  {label}: {', '.join(names)}")
    if asked.layout.dp > 1:
        _say("  adapters are loaded pinned, as DP attention asks")


def _warn_about_graphs(asked: launch.Launch, entries: known.KnownFindings, target: targets.Target) -> None:
    """The trials run eagerly, so what is on record about this backend's graphs is worth a word."""
    for entry in entries.entries if asked.graph else ():
        if set(entry.when) == {"graph", f"backend={asked.server.backend}"} and entry.applies_to(
            target.version
        ):
            _say("  CUDA graphs are not tested here, and this backend has a fault with them:")
            for line in text.about(entry, target):
                _say(f"    {line}")


def _show_findings(
    examination: Examination, entries: known.KnownFindings, folder: ReportFolder, target: targets.Target
) -> None:
    for sighting in examination.sightings.values():
        finding, (seen, *further) = sighting.finding, sighting.seen.values()
        lines = [
            f"{text.title(seen)}  {sighting.subject}, {sighting.trial}",
            _CONSEQUENCES[seen.kind],
            *(line for found in (seen, *further) for line in found.message.split("\n")),
        ]
        lines += [
            line
            for entry in entries.entries
            if entry.id == finding.known
            for line in text.about(entry, target)
        ]
        if not finding.known:
            lines.append("this is not a known finding")
        lines.append(f"replay: {text.replay_command(folder.path / folder.save(finding.case), target.spec)}")
        _say()
        _say(*lines)


def _verdict(examination: Examination, ledgers: dict[str, list[Line]]) -> tuple[str, int]:
    if examination.sightings:
        return "FAIL: SGLang will not serve this correctly", errors.FINDING
    for result in examination.results:
        if result.verdict != "pass":
            label = "REFUSED: SGLang declines this" if result.verdict == "refused" else "COULD NOT TEST"
            return (
                f"{label}: {errors.one_line(result.error or next(iter(result.reasons)))}",
                errors.CANNOT_TEST,
            )
    if left := sum(
        line.tensors for lines in ledgers.values() for line in lines if NOT_CHECKED in line.status
    ):
        return (
            f"COULD NOT TEST: {left:,} tensors are not checked; the others are served correctly",
            errors.CANNOT_TEST,
        )
    return "PASS: every check agrees with the reference", errors.CONFORMS


def _check(arguments: argparse.Namespace, run: Run, folder: ReportFolder) -> str:
    """Fills in `run`, and returns the verdict."""
    if not 0 <= arguments.seed < 1 << 32:
        raise BadInput("--seed must be from 0 to 4294967295")
    given, entries = model_config.read(arguments.model), known.load(arguments.known)
    run.known = entries
    folders = [adapter_folder.read(path, given.model.vocab) for path in dict.fromkeys(arguments.adapter)]
    adapters = [views.fold(given.model, one) for one in folders]
    run.target = target = targets.resolve(arguments.sglang)
    ledgers: dict[str, list[Line]] = {}
    with evaluator(target) as judge:
        asked = launch.read(
            judge.parse_flags(launch.without_program(arguments.passed_on)), given.dtype, target.name
        )
        planner = Planner(given.model, asked, arguments.seed)
        adapters = adapters or planner.generated()
        # Planned once ahead, so that flags which cannot serve an adapter are told before anything runs.
        for view in (view for adapter in adapters for view in adapter.views):
            planner.at_startup(view)
        _show_launch(given, asked, target)
        _warn_about_graphs(asked, entries, target)

        def note_trial(name: str, result: PropertyResult) -> None:
            folder.publish(run)
            _show_trial(name, result)

        examination = Examination(planner, judge, entries, note_trial)
        run.results = examination.results
        for adapter in adapters if folders else adapters[:1]:
            _say()
            _say(f"adapter: {adapter.name}", *(f"note: {note}" for note in adapter.notes))
            ledgers[adapter.name] = examination.examine(adapter)
            for line in ledgers[adapter.name]:
                _say(f"  {line.tensors:>8,} tensors {line.status}: {_names(line.modules)}")
        if len(adapters) > 1:
            _say()
            _say("all adapters in one batch")
            examination.examine_together(adapters)
    interrupts.hold()
    verdict, run.exit_code = _verdict(examination, ledgers)
    run.extra["check"] = {
        "verdict": verdict,
        "flags": {"used": asked.used, "untested": asked.untested, "ignored": asked.ignored},
        "tensors": {name: [dataclasses.asdict(line) for line in lines] for name, lines in ledgers.items()},
    }
    _show_findings(examination, entries, folder, target)
    return verdict


def execute(arguments: argparse.Namespace) -> int:
    run, folder = Run(arguments.sglang, "cpu", arguments.seed, "check"), ReportFolder(arguments.report_dir)
    with folder.reporting(run):
        verdict = _check(arguments, run, folder)
    _say()
    _say(verdict)
    assert run.exit_code is not None
    return run.exit_code
