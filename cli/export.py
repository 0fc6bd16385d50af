"""Write a reproduction and a bug report for a case. Neither needs this suite."""

import argparse
from pathlib import Path

from ..cases import limits
from ..cases.inputs import BadInput
from ..harness import errors, known, targets
from ..harness.evaluate import evaluator
from ..harness.workers import gpus
from . import flags

_FILES = ("repro.py", "control.py", "issue.md")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("case", metavar="CASE.json", type=Path)
    parser.add_argument("folder", metavar="DIR", type=Path, help=f"where {', '.join(_FILES)} go")
    flags.add_sglang(parser)
    flags.add_device(parser)
    parser.add_argument("--force", action="store_true", help="replace those files if they are there")
    flags.add_known(parser)


def execute(arguments: argparse.Namespace) -> int:
    case, entries = limits.load_runnable(arguments.case, arguments.device), known.load(arguments.known)
    folder: Path = arguments.folder
    if not arguments.force and (there := [name for name in _FILES if (folder / name).exists()]):
        raise BadInput(f"{folder / there[0]} is there already, and may have your edits; --force replaces it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot make the folder {folder}: {error.strerror}") from None
    if arguments.device == "cuda":
        gpus.visible()
    with evaluator(targets.resolve(arguments.sglang), arguments.device) as judge:
        # torch and transformers are imported here while the workers import SGLang.
        from ..harness.exports import exporting

        reproduces, verdict = exporting.export(exporting.examine(case, entries, judge), folder)
    print(errors.printable(verdict))
    return errors.CONFORMS if reproduces else errors.CANNOT_TEST
