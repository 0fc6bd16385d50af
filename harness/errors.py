"""How a command ends."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterable

from ..cases.inputs import BadInput

CONFORMS = 0
FINDING = 1
BAD_USAGE = 2
CANNOT_TEST = 125
INTERRUPTED = 130


class CannotTest(Exception):
    """The suite cannot do its job here. The message is one line that names the cause."""


def printable(text: str) -> str:
    """Keeps text from a file or from SGLang from steering the terminal, or starting a line of its own."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def one_line(error: object) -> str:
    return printable(" ".join(str(error).split()))


def paragraph(lines: Iterable[str]) -> str:
    """The first line, with the others indented under it."""
    return "\n  ".join(map(printable, lines))


def say(*lines: str) -> None:
    print(paragraph(lines), flush=True)


def how_it_ended(code: int) -> str:
    """Says how a process ended. A negative code is a signal."""
    return f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


def wants_traceback(error: BaseException) -> bool:
    is_foreseen = isinstance(error, BadInput | CannotTest | KeyboardInterrupt)
    return bool(os.environ.get("LORA_CONFORMANCE_DEBUG")) and not is_foreseen


def exit_code_for(error: BaseException) -> int:
    """Never 1, Python's own code for an exception, which `git bisect run` would read as a finding."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    return BAD_USAGE if isinstance(error, BadInput) else CANNOT_TEST


def cause_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, BadInput | CannotTest):
        return one_line(error)
    if isinstance(error, OSError) and error.strerror:
        return one_line(f"{error.strerror}: {error.filename}" if error.filename else error.strerror)
    last_line = str(error).strip().rpartition("\n")[2]
    return one_line(f"{type(error).__name__}: {last_line} (set LORA_CONFORMANCE_DEBUG=1 for the traceback)")


def complain(cause: str) -> None:
    # After a hang-up there is no terminal left to tell.
    with contextlib.suppress(OSError):
        print(f"lora-conformance: {cause}", file=sys.stderr)


def flush_output() -> None:
    """If the output has nowhere to go, Python's own last flush would print a complaint and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
