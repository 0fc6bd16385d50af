"""Say whether a launch command will serve its adapters correctly. Any finding, known or not, exits 1."""

import argparse
from pathlib import Path

from ..cases import launches
from ..cases.inputs import BadInput, read_json
from ..harness import errors, known, targets
from ..harness.deployments import adapter_folder, command, model_config, pasted
from ..harness.evaluate import evaluator
from ..harness.reports.folder import ReportFolder, Run
from . import flags


def _card(name: str) -> str:
    return name.upper().removeprefix("NVIDIA").replace(" ", "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- LAUNCH COMMAND"
    about = (
        "a config.json, a folder that holds one, or a Hugging Face id (default: the command's --model-path)"
    )
    parser.add_argument("--model", help=about)
    about = (
        "an adapter's folder; repeatable (default: the command's --lora-paths, or else generated adapters)"
    )
    parser.add_argument("--adapter", metavar="DIR", type=Path, action="append", default=[], help=about)
    about = f"the card whose defaults SGLang resolves: {', '.join(launches.CARDS)} (default: H100)"
    parser.add_argument(
        "--gpu", metavar="NAME", type=_card, choices=launches.CARDS, default="H100", help=about
    )
    about = "how the adapters of --adapter reach the server (default: as the flags suggest)"
    parser.add_argument("--loading", choices=("at-start-up", "late", "as-tensors"), help=about)
    parser.add_argument("--pinned", action="store_true", help="the adapters of --adapter are pinned")
    about = "a JSON file with the keyword arguments of sglang.Engine, in place of a launch command"
    parser.add_argument("--engine-args", metavar="FILE", type=Path, help=about)
    parser.add_argument(
        "--strict", action="store_true", help="exit 125 if anything that can matter was not tested"
    )
    flags.add_sglang(parser)
    parser.add_argument("--seed", type=int, default=0, help="for the generated prompts and weights")
    flags.add_report_dir(parser)
    flags.add_known(parser)


def _check(arguments: argparse.Namespace, run: Run, folder: ReportFolder) -> str:
    """Fills in `run`, and returns the verdict."""
    if not 0 <= arguments.seed < 1 << 32:
        raise BadInput("--seed must be from 0 to 4294967295")
    given, run.known = pasted.read(arguments.passed_on), known.load(arguments.known)
    if arguments.engine_args and arguments.passed_on:
        raise BadInput("give either --engine-args or a launch command")
    of_an_engine = read_json(arguments.engine_args, "Engine's arguments") if arguments.engine_args else {}
    # Local files are read first, so that a bad one is told before SGLang is imported.
    is_local = arguments.model and not model_config.is_on_the_hub(arguments.model)
    config = model_config.published(arguments.model) if is_local else None
    folders = [adapter_folder.read(path) for path in dict.fromkeys(arguments.adapter)]
    if not (arguments.model or given.flags or given.served_model or of_an_engine):
        raise BadInput("name a model: with --model, or with a launch command after --")
    run.target = target = targets.resolve(arguments.sglang)
    with evaluator(target) as judge:
        # torch, transformers and PEFT are imported here while the workers import SGLang.
        from ..harness.deployments.checking import CheckRun
        from ..harness.deployments.trials import Loading

        given = pasted.of_flags(judge.as_flags(of_an_engine)) if of_an_engine else given
        asked = command.read(given, judge.parse_flags(given.local_flags), target.name)
        if not (model := arguments.model or (asked.model and given.local(asked.model))):
            raise BadInput("name a model: with --model, or with --model-path in the launch command")
        loading = Loading(arguments.loading, arguments.pinned)
        if loading.is_into_a_running_server and asked.adapters and not folders:
            raise BadInput(
                "--loading is for the adapters of --adapter; those of --lora-paths load at start-up"
            )
        # Adapters that are loaded later join the command's own. Others take their place.
        replaces = bool(folders) and not loading.is_into_a_running_server
        overridden = {
            name for name, own in (("model_path", arguments.model), ("lora_paths", replaces)) if own
        }
        config = config or model_config.published(model, revision=asked.values.get("revision"), **given.hub)
        paths = () if replaces else dict.fromkeys(given.local(one.path) for one in asked.adapters)
        folders = [*(adapter_folder.as_named(path, **given.hub) for path in paths), *folders]
        check = CheckRun(judge, run, folder, arguments.gpu, arguments.strict, loading)
        return check.carry_out(config, folders, asked, overridden, model)


def execute(arguments: argparse.Namespace) -> int:
    run, folder = Run(arguments.sglang, "cpu", arguments.seed, "check"), ReportFolder(arguments.report_dir)
    with folder.reporting(run):
        verdict = _check(arguments, run, folder)
    print(f"\n{errors.printable(verdict)}", flush=True)
    assert run.exit_code is not None
    return run.exit_code
