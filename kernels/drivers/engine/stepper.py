"""Runs an engine one scheduler iteration at a time, so that a history replays bit for bit."""

import asyncio
import collections
import multiprocessing
import signal
import socket
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from ....cases.observations import Observation
from ...bridge.features import MovedSeam
from ...stand_ins.usage import note
from . import followers, sockets
from .loop import Inbox, SteppedLoop
from .processes import Stopped

_SECONDS_TO_ARRIVE = 30


class Stepper:
    """Make it before the engine starts, and call `take_over` after."""

    def __init__(self, folder: Path, seen: Observation) -> None:
        note("stepping")
        self.loop, self._seen = SteppedLoop(), seen
        asyncio.set_event_loop(self.loop)
        self._inbox = Inbox(self.loop)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(folder / "stepper"))
        self._listener.listen()
        sockets.hold_children(folder / "stepper")
        self._held: dict[Connection, sockets.Held] = {}
        # Frames that have been sent and not taken, by address.
        self._due = collections.Counter[str]()
        self._children: set[BaseProcess] = set()
        # All of the engine's processes, if some of them are not held.
        self._watched: list[int] = []

    def _ready(self, sources: list[Any], timeout: float | None = None) -> list[Any]:
        # A child that has died by now is no longer among the active ones.
        self._children.update(multiprocessing.active_children())
        deaths = [child.sentinel for child in self._children]
        ready = wait([*sources, *deaths], timeout)
        if any(source in deaths for source in ready):
            raise Stopped
        return ready

    def _await(self, running: list[Connection]) -> None:
        while running:
            for connection in self._ready(running):
                try:
                    held = self._held[connection] = connection.recv()
                except (EOFError, OSError):
                    raise Stopped from None
                running.remove(connection)
                self._due.update(held.sent)
                self._seen.stand_ins |= held.stand_ins
        self._seen.launches = sum(held.launches for held in self._held.values())
        self._seen.graph_replays = sum(held.graph_replays for held in self._held.values())

    def take_over(self, dp_ranks: int) -> None:
        """Each DP rank has a scheduler that reads a socket. So has the detokenizer, and several a controller."""
        arrived = []
        for _ in range(dp_ranks + 1 + (dp_ranks > 1)):
            if not self._ready([self._listener], _SECONDS_TO_ARRIVE):
                raise MovedSeam("a process of the engine does not read a ZeroMQ PULL socket")
            arrived.append(Connection(self._listener.accept()[0].detach()))
        self._await(arrived)
        if len(processes := psutil.Process().children(recursive=True)) > len(self._held):
            self._watched = [process.pid for process in processes]
        # From here on a death shows as a closed connection. Exceptions from a handler could land anywhere.
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)

    def _release(self, connections: list[Connection]) -> None:
        for connection in connections:
            connection.send(self._due.pop(self._held[connection].address, 0))
        self._await(connections)

    def _pass_on(self) -> None:
        while relays := [
            c for c, held in self._held.items() if not held.is_scheduler and self._due[held.address]
        ]:
            self._release(relays[:1])

    def _await_followers(self) -> None:
        if not self._watched:
            return
        if not followers.wait_until_asleep(self._watched):
            self._watched = []
        self._ready([], timeout=0)

    def _forward_passes(self) -> int:
        return sum(held.forward_passes for held in self._held.values())

    def iterate(self) -> bool:
        """Takes a second by the tokenizer manager's clock. Says whether anything happened."""
        self.loop.settle()
        passes, was_asked = self._forward_passes(), bool(sockets.sent)
        self._due.update(sockets.sent)
        sockets.sent.clear()
        self._pass_on()
        self._release([connection for connection, held in self._held.items() if held.is_scheduler])
        self._pass_on()
        self._await_followers()
        answers = self._due.pop(self._inbox.address or "", 0)
        self._inbox.take(answers)
        self.loop.now += 1
        self.loop.settle()
        return was_asked or bool(answers) or self._forward_passes() > passes
