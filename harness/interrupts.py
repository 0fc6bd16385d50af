"""Ctrl-C, SIGTERM and a hang-up all become one KeyboardInterrupt, at a moment when that is safe."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterator

# A wrapper's echo of the signal, within this many seconds, must not cut the clean-up short.
_ECHO = 5.0

_is_allowed = False
_is_waiting = False
_last_raised = -math.inf


def _interrupt(*_: object) -> None:
    global _is_waiting, _last_raised
    _is_waiting = not _is_allowed
    if _is_allowed and time.monotonic() - _last_raised > _ECHO:
        _last_raised = time.monotonic()
        raise KeyboardInterrupt


def hold() -> None:
    """From here on, an interrupt waits for `allow`. With no such call to come, the command just ends."""
    global _is_allowed
    _is_allowed = False


def allow() -> None:
    global _is_allowed
    _is_allowed = True
    if _is_waiting:
        _interrupt()


@contextlib.contextmanager
def taken_over(for_good: bool) -> Iterator[None]:
    """Starts with interrupts held. A program that called us as a function gets its own handlers back."""
    global _is_waiting
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = {number: signal.getsignal(number) for number in numbers}
    hold()
    for number in numbers:
        # Under nohup, a hang-up is to be ignored.
        if number != signal.SIGHUP or before[number] != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN if for_good else before[number])
        _is_waiting = False


@contextlib.contextmanager
def kept_from_children() -> Iterator[None]:
    """Holds interrupts. Processes started inside never get Ctrl-C, so their parent has to end them."""
    hold()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_with_parent(parent: int, number: signal.Signals) -> None:
    """Sends this process the signal once its parent is gone, however that ended."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, daemon=True).start()
