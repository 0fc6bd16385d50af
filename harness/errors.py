"""How a command ends."""

import math
import signal
import time

CONFORMS = 0
FINDING = 1
BAD_USAGE = 2
CANNOT_TEST = 125
INTERRUPTED = 130


class CannotTest(Exception):
    """The suite cannot do its job here. The message is one line that names the cause."""


def interrupt_once() -> None:
    """Ctrl-C and SIGTERM both interrupt. A wrapper's echo of the signal must not cut the clean-up short."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > 5:
            last = time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def printable(text: str) -> str:
    """Keeps text from a file or from SGLang from steering the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(error: object) -> str:
    return printable(" ".join(str(error).split()))
