"""Reads the command line, and hands it to its command."""

import argparse
import importlib.metadata
from typing import NoReturn

from ..cases.inputs import BadInput
from ..harness import interrupts
from ..harness.deployments import secrets
from . import bisect, check, export, matrix, python, repair, replay, run

_EXIT_CODES = (
    "Exit codes: 0 conforms, 1 a finding, 2 bad usage or input, 125 could not test, 130 interrupted."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    about = "Runs generated cases through SGLang's real LoRA code, and compares with a simple reference."
    parser = _Parser(prog="lora-conformance", description=about, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=importlib.metadata.version("lora-conformance"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, replay, bisect, matrix, check, repair, export, python):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, epilog=_EXIT_CODES
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def dispatch(words: list[str]) -> int:
    # What these two commands pass on is not ours to parse.
    if words[:1] == ["run"] and not {"-h", "--help"} & set(words):
        return run.execute(argparse.Namespace(passed_on=words[1:]))
    cut = words.index("--") if words[:1] == ["check"] and "--" in words else len(words)
    # A launch command that lacks the -- before it would be quoted in the parser's complaint.
    own = secrets.hidden_in_words(words[:cut]) if words[:1] == ["check"] else words
    arguments = _parser().parse_args(own, argparse.Namespace(passed_on=words[cut + 1 :]))
    interrupts.allow()
    code: int = arguments.execute(arguments)
    return code
