"""The `lora-conformance` command."""

import argparse
import importlib.metadata
import io
import os
import sys
from typing import NoReturn

from ..harness import errors
from ..strategies.cases.inputs import BadInput
from . import bisect, check, matrix, replay, run

_EXIT_CODES = "Exit codes: 0 conforms, 1 a finding, 2 bad usage or input, 125 could not test."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    about = "Runs generated cases through SGLang's real LoRA code, and compares with a simple reference."
    parser = _Parser(prog="lora-conformance", description=about, epilog=_EXIT_CODES)
    parser.add_argument("--version", action="version", version=importlib.metadata.version("lora-conformance"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run, replay, bisect, matrix, check):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, epilog=_EXIT_CODES
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def _dispatch(words: list[str]) -> int:
    # What these two commands pass on is not ours to parse.
    if words[:1] == ["run"] and not {"-h", "--help"} & set(words):
        return run.execute(argparse.Namespace(passed_on=words[1:]))
    cut = words.index("--") if words[:1] == ["check"] and "--" in words else len(words)
    arguments = _parser().parse_args(words[:cut], argparse.Namespace(passed_on=words[cut + 1 :]))
    code: int = arguments.execute(arguments)
    return code


def _fail(cause: object, code: int) -> int:
    print(f"lora-conformance: {errors.one_line(cause)}", file=sys.stderr)
    return code


def main(words: list[str] | None = None) -> int:
    errors.interrupt_once()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost the verdict.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(sys.argv[1:] if words is None else words)
    except BadInput as error:
        return _fail(error, errors.BAD_USAGE)
    except errors.CannotTest as error:
        return _fail(error, errors.CANNOT_TEST)
    except KeyboardInterrupt:
        return _fail("interrupted", errors.INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return errors.CANNOT_TEST
    except Exception as error:
        if os.environ.get("LORA_CONFORMANCE_DEBUG"):
            raise
        # Python's own exit code would be 1, which `git bisect run` reads as a finding.
        cause = f"{type(error).__name__}: {error} (set LORA_CONFORMANCE_DEBUG=1 for the traceback)"
        return _fail(cause, errors.CANNOT_TEST)


if __name__ == "__main__":
    sys.exit(main())
