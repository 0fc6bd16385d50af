"""CUDA's streams and events on a CPU.

Work runs at once, and vector clocks say what a GPU would have been free to reorder. So a missing wait is a race
here, whichever order the work would have taken.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...cases.observations import Hazard, Locus
from ..bridge.callers import Caller, caller
from ..monitors import hazards
from .usage import note

# By stream, how much of its work is known to come first.
Clock = collections.Counter["Stream"]
# Of each storage. A race shows between one stream's last accesses and the next stream's first.
_ACCESSES_KEPT = 64


class CaptureFails(Exception):
    """CUDA would end the capture with an error."""


@dataclass(eq=False)
class _Capture:
    # Each with how much work it had had when it joined.
    streams: dict["Stream", int]
    # SGLang may catch one. The capture is lost all the same.
    failures: list[CaptureFails] = field(default_factory=list)


class Stream:
    device = torch.device("cpu")
    _handles = itertools.count()

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream, self.clock, self.maker = next(self._handles), Clock(), caller()

    def __str__(self) -> str:
        return f"the stream made in {self.maker.function}" if self.maker.is_lora else "the model's stream"

    def wait_event(self, event: "Event") -> None:
        if _capture and event.capture is _capture and self not in _capture.streams:
            _capture.streams[self] = self.clock[self]
        elif (
            _capture
            and self in _capture.streams
            and event.clock is not None
            and event.capture is not _capture
        ):
            forbid("a wait for work outside the capture")
        self.clock |= event.clock or Clock()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        _entered.append(self._stream or current_stream())

    def __exit__(self, *_: Any) -> None:
        _entered.pop()


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.clock: Clock | None = None
        self.capture: _Capture | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        self.clock = stream.clock.copy()
        self.capture = _capture if _capture and stream in _capture.streams else None

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def synchronize(self) -> None:
        global _ended
        forbid("a wait by the host")
        _ended |= self.clock or Clock()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, _end: "Event") -> float:
        return 1.0


_entered = [Stream()]
# The work that the host has waited for. It comes before all that is launched from now on.
_ended = Clock()
_capture: _Capture | None = None


def current_stream(_device: Any = None) -> Stream:
    return _entered[-1]


def synchronize(_device: Any = None) -> None:
    forbid("a wait by the host")
    _accesses.clear()


def is_current_stream_capturing() -> bool:
    return bool(_capture and current_stream() in _capture.streams)


def forbid(what: str) -> None:
    """Raises during a capture."""
    if _capture:
        _capture.failures.append(CaptureFails(f"a graph's capture forbids {what}"))
        raise _capture.failures[-1]


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Captures on the current stream."""
    global _capture
    origin = current_stream()
    _capture = capture = _Capture({origin: 0})
    try:
        yield
    finally:
        _capture = None
    if capture.failures:
        raise capture.failures[0]
    for forked, before in capture.streams.items():
        if max(origin.clock[forked], before) < forked.clock[forked]:
            raise CaptureFails(f"a graph's capture ends with unjoined work on {forked}")


class Touch(NamedTuple):
    """What a kernel or an operator does to one tensor."""

    writes: bool
    tensor: str
    # Gives the offset of each element's first byte, and the elements' width. Few accesses are ever asked.
    elements: Callable[[], tuple[NDArray[np.int64], int]]


class _Access(NamedTuple):
    stream: Stream
    time: int
    touch: Touch
    work: str
    caller: Caller

    def __str__(self) -> str:
        verb = "writes" if self.touch.writes else "reads"
        return f"{self.work} {verb} {self.touch.tensor} at {self.caller}, on {self.stream}"


_accesses = weakref.WeakKeyDictionary[torch.UntypedStorage, collections.deque[_Access]]()


def _overlap(first: _Access, second: _Access) -> bool:
    (ours, our_width), (theirs, their_width) = first.touch.elements(), second.touch.elements()
    unit = max(our_width, their_width)
    return bool(np.isin(ours // unit, theirs // unit).any())


def _races(earlier: _Access, later: _Access) -> bool:
    other, own = earlier.stream, later.stream
    return (
        other is not own
        # The scheduler's own streams are not on trial, and on a CPU it leaves out some of their waits.
        and (other.maker.is_lora or own.maker.is_lora)
        and (earlier.touch.writes or later.touch.writes)
        and earlier.time > max(own.clock[other], _ended[other])
        and _overlap(earlier, later)
    )


def launch(work: str, by: Caller, touches: list[tuple[torch.UntypedStorage, Touch]]) -> None:
    """Puts a kernel or an operator on the current stream."""
    own = current_stream()
    own.clock[own] += 1
    if own.maker.is_lora:
        note("streams")
    for storage, touch in touches:
        access = _Access(own, own.clock[own], touch, work, by)
        earlier = _accesses.setdefault(storage, collections.deque(maxlen=_ACCESSES_KEPT))
        if rival := next((other for other in reversed(earlier) if _races(other, access)), None):
            side = own if own.maker.is_lora else rival.stream
            first, second = ("write" if one.touch.writes else "read" for one in (rival, access))
            locus = Locus(aspect=f"{second} after {first}, with a stream made", function=side.maker.function)
            hazards.note(Hazard("race", locus, f"nothing orders these two: {rival}; {access}"))
        earlier.append(access)


def begin_case() -> None:
    _entered[:] = [Stream()]
    _ended.clear()
    _accesses.clear()


def install() -> None:
    """SGLang's code for any device asks `torch.cpu`. So does LoRA's code for CUDA, through `cpu.py`."""
    vars(torch.cpu).update(
        Stream=Stream,
        Event=Event,
        StreamContext=StreamContext,
        stream=StreamContext,
        current_stream=current_stream,
        synchronize=synchronize,
    )
    vars(torch._C)["_cuda_getCurrentRawStream"] = lambda _: current_stream().cuda_stream
