"""Run a script against the target, with the stand-ins in place, and exit as it does."""

import argparse
from pathlib import Path

from ..cases.inputs import BadInput
from ..harness import targets
from ..harness.workers import gpus, script_host
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--sglang SPEC] [--device DEVICE] (SCRIPT | -m MODULE) [ARGUMENT ...]"
    flags.add_sglang(parser)
    flags.add_device(parser)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, such as pytest")
    parser.add_argument(
        "script", metavar="SCRIPT", nargs=argparse.REMAINDER, help="a file, and its arguments"
    )


def execute(arguments: argparse.Namespace) -> int:
    words = ["-m", *arguments.module] if arguments.module else arguments.script
    if not words:
        raise BadInput("name a script, or a module with -m")
    if not arguments.module and not Path(words[0]).is_file():
        raise BadInput(f"there is no script {words[0]}")
    if arguments.device == "cuda":
        gpus.visible()
    return script_host.run(targets.resolve(arguments.sglang).root, arguments.device, words)
