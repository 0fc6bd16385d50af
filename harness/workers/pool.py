"""The workers that one process runs its cases on. They last from case to case, and so do their groups."""

import time
import uuid
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from ...cases.limits import is_large, ranks_of
from ...cases.observations import Observation, Stop
from ...cases.types import Case, Layout, ServingCase
from .gpus import GpuPool
from .messages import Hello, Job
from .worker import Worker

_POLL = 0.1
# A look at the workers reads the whole process table, so a busy one is left alone for this long.
_UNWATCHED = 1.0
# Ranks that all sleep for this long are waiting for each other.
_DEADLOCK = 10.0
# Once a rank has failed, the others can only be waiting for it.
_ABANDONED, _ABANDONED_ON_A_GPU = 0.3, 10.0
# A worker notices by itself when Python code spins. This catches native code.
MOST_CPU_SECONDS = 900.0
# On a GPU, for this long no rank has launched a kernel, compiled one, or got to code where it had not been.
_SECONDS_WITHOUT_A_HEARTBEAT = 60.0
# SGLang and Triton keep a little of every case, which a long run would add up.
_CASES_IN_A_LIFE = 2000
_BLAME = ("out-of-bounds", "does-not-compile", "crash", "hang", "absent", "refused", "error")


def live_layout(case: Case) -> Layout | None:
    """The layout whose ranks each need a worker, if there is more than one. An engine starts its own."""
    if not isinstance(case, ServingCase) or case.kind.starts_engine:
        return None
    return case.layout if case.live and case.layout.tp > 1 else None


def group_sizes(case: Case) -> tuple[int, ...]:
    """Cases that agree in these can follow each other on the same process groups."""
    layout = live_layout(case)
    return (layout.tp, layout.ep, layout.dp) if layout else ()


def _is_nvcc_running() -> bool:
    """A build may take minutes, and a worker may wait for another's."""
    return any(process.info["name"] == "nvcc" for process in psutil.process_iter(["name"]))


def _is_waiting_for_a_peer(hang: Stop) -> bool:
    """In a collective. On a GPU that returns at once, and the rank waits later, where the suite reads a result."""
    return "torch/distributed" in hang.trace or not hang.locus.function


class WorkerPool:
    def __init__(self, home: Path, hello: Hello, gpus: GpuPool | None = None) -> None:
        self._home, self._hello, self._gpus = home, hello, gpus
        self._collectives = hello.collectives if gpus else "gloo"
        self._workers: list[Worker] = []
        self._world: object = None
        self._rendezvous: str | None = None
        self._cases = 0

    def take(self, count: int) -> list[Worker]:
        new = [Worker(self._home, self._hello) for _ in range(count - len(self._workers))]
        try:
            for worker in new:
                worker.await_ready()
        except BaseException:
            for worker in new:
                worker.close()
            raise
        self._workers += new
        return self._workers[:count]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._workers, self._world, self._rendezvous, self._cases = [], None, None, 0

    def _collect(self, workers: Sequence[Worker]) -> tuple[list[Observation], bool]:
        """Each rank's reply, and whether all ranks are fit to go on."""
        waiting: dict[Any, int] = {worker.connection: rank for rank, worker in enumerate(workers)}
        replies: dict[int, Observation] = {}
        intact, started = True, time.monotonic()
        first_used, used, quiet_since, last_reply = None, 0.0, started, started
        while waiting:
            for connection in wait(list(waiting), _POLL):
                rank = waiting.pop(connection)
                quiet_since = last_reply = time.monotonic()
                try:
                    replies[rank] = workers[rank].connection.recv()
                except (EOFError, OSError):
                    replies[rank], intact = Observation(stop=workers[rank].death(rank)), False
            if waiting and (self._home / "stopped").exists():
                # A debugger is waiting for the user.
                started = quiet_since = time.monotonic()
            now, failed = time.monotonic(), any(reply.stop for reply in replies.values())
            if not waiting or now - quiet_since < (_POLL if failed else _UNWATCHED):
                continue
            activity = [worker.activity() for worker in workers]
            total = sum(seconds for seconds, _ in activity)
            first_used = total if first_used is None else first_used
            # gloo's own thread wakes now and then, so a sleeper uses a little CPU.
            has_worked = total - used > 0.02 * len(workers) + 0.03 * (now - quiet_since)
            if has_worked or any(busy for _, busy in activity):
                used, quiet_since = total, now
            if self._gpus:
                # A rank that waits in NCCL spins, and so never looks idle.
                silence = min(now - started, *(worker.seconds_since_a_heartbeat() for worker in workers))
                if silence > _SECONDS_WITHOUT_A_HEARTBEAT / 2 and _is_nvcc_running():
                    started = now
                is_stuck = silence > _SECONDS_WITHOUT_A_HEARTBEAT
                overdue = is_stuck or (failed and now - last_reply > _ABANDONED_ON_A_GPU)
            else:
                overdue = now - quiet_since > _DEADLOCK or total - first_used > MOST_CPU_SECONDS * len(
                    workers
                )
            if failed and (overdue or now - quiet_since > _ABANDONED):
                intact = False
                break
            if overdue:
                hangs = [workers[rank].hang(rank) for rank in sorted(waiting.values())]
                stop, intact = min(hangs, key=_is_waiting_for_a_peer), False
                replies[stop.rank] = Observation(stop=stop)
                break
        return [replies[rank] for rank in sorted(replies)], intact

    def _run(self, case: Case, layout: Layout | None, gpus: tuple[int, ...]) -> Observation:
        if (layout, gpus) != self._world:
            if self._rendezvous and self._collectives == "nccl":
                # All ranks would have to leave an NCCL world together, and some may be stuck in a collective.
                self.close()
            self._world = (layout, gpus)
            self._rendezvous = f"file://{self._home}/{uuid.uuid4().hex}" if layout else None
        workers = self.take(layout.tp if layout else 1)
        try:
            for rank, worker in enumerate(workers):
                worker.connection.send(
                    Job("observe", (case, rank, self._rendezvous, gpus, self._collectives))
                )
        except OSError:
            self.close()
            return Observation(stop=Stop("error", "a worker died between two cases"))
        replies, intact = self._collect(workers)
        seen = Observation()
        for reply in replies:
            seen.absorb(reply)
        stops = [reply.stop for reply in replies if reply.stop]
        seen.stop = min(stops, key=lambda stop: (stop.lost_a_peer, _BLAME.index(stop.kind)), default=None)
        self._cases += 1
        if not intact or any(reply.spoiled for reply in replies) or self._cases >= _CASES_IN_A_LIFE:
            self.close()
        elif len({(reply.stop.step, reply.stop.locus) if reply.stop else None for reply in replies}) > 1:
            # Ranks that stopped at different points may have left a collective half done.
            self._world = None
        return seen

    def run(self, case: Case) -> Observation:
        layout = live_layout(case)
        if self._gpus is None:
            return self._run(case, layout, ())
        ranks = len(ranks_of(case)) if layout or case.kind.starts_engine else 1
        with self._gpus.lease(ranks, is_large(case)) as gpus:
            return self._run(case, layout, gpus)
