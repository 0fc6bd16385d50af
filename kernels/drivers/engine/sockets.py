"""Holds each of the engine's processes at its ZeroMQ socket, until it is told how many messages to take."""

import collections
import itertools
import os
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

import torch
import zmq

from ...bridge.features import around, need
from ...stand_ins import cache_tiers, usage
from .processes import work

# Frames that this process has sent, by address, and has yet to report.
sent = collections.Counter[str]()


@dataclass(frozen=True)
class Held:
    """What a process says when it has done all that it can."""

    address: str
    # A scheduler does an iteration even when no message is due. Any other process only passes messages on.
    is_scheduler: bool
    sent: dict[str, int]
    forward_passes: int
    launches: int
    graph_replays: int
    stand_ins: frozenset[str]


def address_of(socket: Any) -> str:
    return str(socket.getsockopt(zmq.LAST_ENDPOINT).decode())


def keep_private(folder: Path) -> None:
    """Turns TCP ports into files, so that nothing listens on the network and engines do not collide."""
    ports = itertools.count(1)

    def attach(stock: Any, socket: Any, address: str) -> Any:
        if address.startswith("tcp://"):
            address = f"ipc://{folder}/port-{address.rpartition(':')[2]}"
        return stock(socket, address)

    @around(zmq.Socket, "bind_to_random_port")
    def bind_to_random_port(_stock: Any, socket: Any, *_: Any, **__: Any) -> int:
        port = next(port for port in ports if not (folder / f"port-{port}").exists())
        socket.bind(f"tcp://*:{port}")
        return port

    for name in ("bind", "connect"):
        around(zmq.Socket, name)(attach)


class _Gate:
    def __init__(self, stepper: Path) -> None:
        self._stepper = stepper
        self.is_scheduler = False
        self._connection: Connection | None = None
        self._socket: Any = None
        self._due = 0
        # The scheduler has been let go, and has yet to find its socket empty.
        self._is_draining = False

    def guards(self, socket: Any) -> bool:
        if self._socket is None and getattr(socket, "type", None) == zmq.PULL:
            self._socket, self._connection = socket, Client(str(self._stepper))
        return socket is self._socket

    def _hold(self) -> None:
        assert self._connection
        cache_tiers.run_storage_threads()
        if torch.cuda.is_initialized():
            # A copy runs beside its iteration, and has ended by the next.
            torch.cuda.synchronize()
        counts = work["forward passes"], work["launches"], work["graph replays"]
        self._connection.send(
            Held(address_of(self._socket), self.is_scheduler, dict(sent), *counts, frozenset(usage.used))
        )
        sent.clear()
        self._due = self._connection.recv()
        self._is_draining = self.is_scheduler
        work["iterations"] += 1

    def admit(self) -> None:
        """Returns once a frame is due."""
        if not self._due and not self._is_draining:
            self._hold()
        if not self._due:
            self._is_draining = False
            raise zmq.Again
        self._due -= 1


def hold_children(stepper: Path) -> None:
    """Call in the engine's first process. `stepper` is where that one listens."""
    gate, host = _Gate(stepper), os.getpid()

    @around(zmq.Socket, "send")
    def send(stock: Any, socket: Any, data: Any, flags: int = 0, *args: Any, **kwargs: Any) -> Any:
        if socket.type != zmq.PUSH:
            return stock(socket, data, flags, *args, **kwargs)
        sent[address_of(socket)] += 1
        return stock(socket, data, flags & ~zmq.NOBLOCK, *args, **kwargs)

    @around(zmq.Socket, "recv")
    def recv(stock: Any, socket: Any, flags: int = 0, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != host and gate.guards(socket):
            gate.admit()
            flags &= ~zmq.NOBLOCK
        return stock(socket, flags, *args, **kwargs)

    @around(zmq.Poller, "poll")
    def poll(stock: Any, poller: Any, timeout: int | None = None) -> Any:
        """A guarded socket is always ready, since reading it is what holds the process."""
        guarded = [entry for entry in poller.sockets if os.getpid() != host and gate.guards(entry[0])]
        return guarded or stock(poller, timeout)

    @around(need("Scheduler", "sglang.srt.managers.scheduler"), "__init__")
    def init(stock: Any, *args: Any, **kwargs: Any) -> None:
        gate.is_scheduler = True
        stock(*args, **kwargs)
