"""Ends a case whose Python code spins. A case that is merely large keeps going."""

import contextlib
import signal
from collections.abc import Callable, Iterator

# CPU seconds, so that a busy machine changes nothing.
PATIENCE = 15.0


class Spinning(BaseException):
    """Not an Exception, which SGLang would catch."""


@contextlib.contextmanager
def watching(progress: Callable[[], object]) -> Iterator[None]:
    last = progress()

    def check(*_: object) -> None:
        nonlocal last
        last, before = progress(), last
        if last == before:
            raise Spinning

    signal.signal(signal.SIGVTALRM, check)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE, PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
