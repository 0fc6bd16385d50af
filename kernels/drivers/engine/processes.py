"""How an engine's processes start and end, and how the reason for an end gets out."""

import ctypes
import functools
import gc
import multiprocessing
import os
import pickle
import posix
import signal
import sys
import time
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import torch

from ....cases.observations import Locus, Stop
from ...bridge import failures
from ...bridge.features import UTILS, around, find, need, replace_everywhere
from ...interpreter import launches
from ...monitors import watchdog
from ...place import Place

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
# What this process has got done. If none of it changes for long, its code spins.
work = {"forward passes": 0, "launches": 0, "iterations": 0, "graph replays": 0}


class Stopped(BaseException):
    """The engine cannot go on. Not an Exception, which SGLang would catch."""

    def __init__(self, stop: Stop | None = None) -> None:
        self.stop = stop


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # A parent that has died already sends no signal.
    if os.getppid() != parent:
        os._exit(1)


def first_stop_in(folder: Path) -> Stop | None:
    recorded: list[Stop] = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.stop"))]
    return min(recorded, key=lambda stop: stop.lost_a_peer, default=None)


class Stops:
    """Each process that fails leaves its reason in the engine's folder."""

    current: "Stops"

    def __init__(self, folder: Path, root: Path) -> None:
        """Make it in the engine's first process."""
        Stops.current, self.host = self, os.getpid()
        self._folder, self.root = folder, root
        # The call that was started last. None during start-up.
        self.step: int | None = None
        self._started = folder / "started"

    def note_start(self) -> None:
        self._started.touch()

    def _stop_for(self, error: BaseException) -> Stop:
        may_refuse = not self._started.exists()
        return failures.stop_for(error, self.root, 0, None, may_refuse, lora_only=False)

    def record(self, error: BaseException, may_be_about_sizes: bool = False) -> None:
        """With `may_be_about_sizes`, as while flags are checked, any words of SGLang's own are a refusal."""
        stop, draft = self._stop_for(error), self._folder / f"{os.getpid()}.draft"
        if may_be_about_sizes and stop.kind == "crash" and isinstance(error, ValueError | AssertionError):
            stop = replace(stop, kind="refused")
        draft.write_bytes(pickle.dumps(stop))
        draft.rename(self._folder / f"{time.monotonic_ns():020}.stop")

    def answer_to(self, error: Exception) -> tuple[str, str]:
        """The message of a call that raised, and its exception unless SGLang turned the call down on purpose."""
        stop = failures.stop_for(error, self.root, 0, None, may_refuse=True, lora_only=False)
        if stop.kind in ("absent", "error"):
            raise Stopped(stop)
        # The HTTP server answers these with their message, as the client's own mistake.
        if isinstance(error, ValueError) or stop.kind == "refused":
            return str(error), ""
        return stop.message, stop.signature

    def first(self) -> Stop | None:
        return first_stop_in(self._folder)

    def explain(self, error: BaseException) -> Stop:
        """An exception in the first process is often only the echo of another's."""
        stop = self.first()
        if stop is None and isinstance(error, Stopped):
            stop = error.stop or Stop("crash", "a process of the engine died", locus=Locus(aspect="died"))
        return replace(stop or self._stop_for(error), step=self.step)


def _count(what: str, owner: Any, method: str) -> None:
    @around(owner, method)
    def counted(stock: Any, *args: Any, **kwargs: Any) -> Any:
        work[what] += 1
        return stock(*args, **kwargs)


def count_launch(*_: Any) -> None:
    work["launches"] += 1


def _progress() -> object:
    return (*work.values(), launches.current_program())


def _give_up(*_: Any, **__: Any) -> NoReturn:
    """SGLang does this while it handles the exception that is the reason."""
    error = sys.exception()
    if error and not isinstance(error, Stopped):
        Stops.current.record(error)
    if os.getpid() == Stops.current.host:
        raise Stopped
    posix.kill(Stops.current.host, signal.SIGQUIT)
    os._exit(1)


def _kill(pid: int, number: int) -> None:
    if number == signal.SIGQUIT:
        _give_up()
    posix.kill(pid, number)


def _supervise_children(place: Place, worker: int) -> None:
    @around(BaseProcess, "run")
    def run(stock: Any, process: BaseProcess) -> None:
        try:
            with watchdog.watching(_progress, place, worker):
                stock(process)
        except (Exception, watchdog.Spinning):
            _give_up()


def fork_for_spawn() -> None:
    """A spawned process would import SGLang anew, and without the stand-ins. No fork outlives its parent."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    forking: dict[str, int] = {}
    os.register_at_fork(
        before=lambda: forking.update(parent=os.getpid()), after_in_child=lambda: die_with(forking["parent"])
    )


@functools.cache
def supervise(place: Place) -> None:
    """Patches the worker that engines are forked from, for good."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    fork_for_spawn()
    _supervise_children(place, os.getpid())
    os.kill = _kill
    replace_everywhere({need("kill_process_tree", *UTILS): _give_up})
    if watcher := find("SubprocessWatchdog", "sglang.srt.utils.watchdog"):
        # Its thread would notice a death at a time of its own.
        watcher.start = lambda _: None
    _count("forward passes", need("ModelRunner", "sglang.srt.model_executor.model_runner"), "forward")
    _count("graph replays", torch.cuda.CUDAGraph, "replay")
    # The collector would touch every object, and so copy its page into each process.
    gc.freeze()
