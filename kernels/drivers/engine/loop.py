"""The tokenizer manager's event loop, with a clock and an inbox that move only when they are told to."""

import asyncio
import collections
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio

from ....cases.observations import Locus, Stop
from .processes import Stopped
from .sockets import address_of

_MOST_TURNS = 10_000


class SteppedLoop(asyncio.SelectorEventLoop):
    _ready: Any

    def __init__(self) -> None:
        super().__init__()
        self.now = 0.0

    def time(self) -> float:
        return self.now

    def add_signal_handler(self, *_: Any) -> None:  # type: ignore[override]
        """The engine is never asked to shut down."""

    def run_in_executor(self, _executor: Any, function: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """A thread would finish at a time of its own."""

        async def run() -> Any:
            return function(*args)

        return self.create_task(run())

    def turn(self) -> None:
        self.call_soon(self.stop)
        self.run_forever()

    def settle(self) -> None:
        for _ in range(_MOST_TURNS):
            self.turn()
            if not self._ready:
                return
        raise Stopped(Stop("hang", "the tokenizer manager spins", locus=Locus(aspect="tokenizer manager")))


class Inbox:
    """Takes over the asynchronous sockets. The frames of an iteration then all arrive in one instant."""

    def __init__(self, loop: SteppedLoop) -> None:
        self._loop = loop
        self._frames = collections.deque[bytes]()
        self._reader: asyncio.Future[bytes] | None = None
        self._socket: Any = None
        self.address: str | None = None

        def send(socket: Any, data: Any, flags: int = 0, **_: Any) -> Any:
            done = loop.create_future()
            done.set_result(zmq.Socket.shadow(socket.underlying).send(data, flags))
            return done

        def recv(socket: Any, *_: Any, **__: Any) -> Any:
            self._socket, self.address = zmq.Socket.shadow(socket.underlying), address_of(socket)
            reader = self._reader = loop.create_future()
            self._hand_over()
            return reader

        zmq.asyncio.Socket.send, zmq.asyncio.Socket.recv = send, recv  # type: ignore[method-assign, assignment]

    def _hand_over(self) -> None:
        if self._frames and self._reader and not self._reader.done():
            self._reader.set_result(self._frames.popleft())

    def take(self, frames: int) -> None:
        self._frames.extend(self._socket.recv() for _ in range(frames))
        self._hand_over()
