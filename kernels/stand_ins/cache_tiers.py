"""Lets the hierarchical prefix cache move keys and values on a CPU, and at times that replay."""

import queue
import threading
from types import SimpleNamespace
from typing import Any

import torch

from ..bridge.features import find_module, sglang_modules
from .usage import note

_SECONDS_FOR_A_JOB = 5
_turns = threading.Condition()
# The storage threads that wait for their turn, each with the queue that it reads.
_waiting: dict[threading.Thread, "queue.Queue[Any]"] = {}
_joined: set[threading.Thread] = set()


class _TurnQueue(queue.Queue[Any]):
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        thread = threading.current_thread()
        if block and thread is not threading.main_thread():
            with _turns:
                _waiting[thread] = self
                _turns.notify_all()
                _turns.wait_for(lambda: thread not in _waiting or thread in _joined)
            block = False
        return super().get(block, timeout)


def _let_joined_threads_finish() -> None:
    """A flush stops the storage threads, and starts new ones."""
    stock = threading.Thread.join

    def join(thread: threading.Thread, timeout: float | None = None) -> None:
        with _turns:
            _joined.add(thread)
            _turns.notify_all()
        stock(thread, timeout)

    threading.Thread.join = join  # type: ignore[method-assign, assignment]


def run_storage_threads() -> None:
    """One at a time, until all are idle. The scheduler calls this between two iterations."""
    with _turns:
        while due := [thread for thread, jobs in _waiting.items() if thread.is_alive() and not jobs.empty()]:
            thread = min(due, key=lambda thread: thread.name)
            del _waiting[thread]
            _turns.notify_all()
            _turns.wait_for(lambda thread=thread: thread in _waiting, _SECONDS_FOR_A_JOB)  # type: ignore[misc]


def _transfer(src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    note("cache-tiers")
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def install() -> None:
    """Call in an engine's first process."""
    _let_joined_threads_finish()
    torch.cuda.cudart = lambda: SimpleNamespace(
        cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0
    )
    torch.cpu.Event.elapsed_time = lambda *_: 1.0  # type: ignore[attr-defined]
    for name in (
        "managers.cache_controller",
        "mem_cache.memory_pool_host",
        "mem_cache.pool_host.mha",
        "mem_cache.pool_host.mla",
    ):
        find_module(f"sglang.srt.{name}")
    for module in sglang_modules():
        if "pool_host" in module.__name__:
            module.transfer_kv_direct = _transfer
        elif module.__name__.endswith("cache_controller"):
            module.Queue = _TurnQueue
