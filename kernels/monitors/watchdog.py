"""Tells a case that is stuck from one that is merely large."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from ..place import Place

# CPU seconds, so that a busy machine changes nothing.
PATIENCE = 15.0
_SECONDS_BETWEEN_BEATS = 1.0
_COMPILERS = ("/triton/compiler/", "/torch/_inductor/", "/torch/_dynamo/output_graph")


class Spinning(BaseException):
    """Not an Exception, which SGLang would catch."""


@contextlib.contextmanager
def _ending_a_spin(progress: Callable[[], object]) -> Iterator[None]:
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


@contextlib.contextmanager
def _beating(progress: Callable[[], object], heart: Path) -> Iterator[None]:
    """Touches the file while this thread makes progress, compiles, or gets to code where it has not been."""
    watched, done, states = threading.get_ident(), threading.Event(), set[object]()

    def beat() -> None:
        while not done.wait(_SECONDS_BETWEEN_BEATS):
            codes = [frame.f_code for frame, _ in traceback.walk_stack(sys._current_frames()[watched])]
            state = progress(), *codes
            if state not in states or any(part in code.co_filename for code in codes for part in _COMPILERS):
                states.add(state)
                heart.touch()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def watching(
    progress: Callable[[], object], place: Place, worker: int
) -> contextlib.AbstractContextManager[None]:
    """On a GPU a wait spins in native code, which no signal ends. So there the worker's pool looks for a heartbeat."""
    if place.device == "cpu":
        return _ending_a_spin(progress)
    return _beating(progress, place.scratch / f"{worker}.heartbeat")
