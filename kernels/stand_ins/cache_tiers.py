"""Lets the hierarchical prefix cache move keys and values on a CPU, and at times that replay."""

import hashlib
import queue
import threading
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..bridge.features import around, find_module, sglang_modules
from .usage import note

_CONTROLLER = "cache_controller"
_SECONDS_FOR_A_JOB = 5
_turns = threading.Condition()
# The storage threads that wait for their turn, each with the queue that it reads.
_waiting: dict[threading.Thread, "queue.Queue[Any]"] = {}
# Those that have been started, and may not have come to their queue yet.
_new: list[threading.Thread] = []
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


def _follow_threads() -> None:
    """A flush stops the storage threads, and starts new ones."""

    @around(threading.Thread, "start")
    def start(stock: Any, thread: threading.Thread) -> None:
        if getattr(vars(thread)["_target"], "__module__", "").endswith(_CONTROLLER):
            _new.append(thread)
        stock(thread)

    @around(threading.Thread, "join")
    def join(stock: Any, thread: threading.Thread, timeout: float | None = None) -> None:
        with _turns:
            _joined.add(thread)
            _turns.notify_all()
        stock(thread, timeout)


def _await_its_return(thread: threading.Thread) -> None:
    _turns.wait_for(lambda: thread in _waiting or thread in _joined, _SECONDS_FOR_A_JOB)


def run_storage_threads() -> None:
    """One at a time, until all are idle. The scheduler calls this between two iterations."""
    with _turns:
        while _new:
            _await_its_return(_new.pop(0))
        while due := [thread for thread, jobs in _waiting.items() if thread.is_alive() and not jobs.empty()]:
            thread = min(due, key=lambda thread: thread.name)
            del _waiting[thread]
            _turns.notify_all()
            _await_its_return(thread)


def _transfer(src_layers: Any, dst_layers: Any, src_indices: Any, dst_indices: Any, page_size: int) -> None:
    note("cache-tiers")
    for source, destination in zip(src_layers, dst_layers, strict=True):
        destination[dst_indices] = source[src_indices]


def _hash_pages(
    words: Any, tokens: int, width: int, is_bigram: bool, digest: bytes | None, page_size: int | None
) -> str | list[str]:
    """SGLang would build this with a C++ compiler. The digest before the first page is SGLang's own work."""
    note("cache-tiers")
    assert not is_bigram, "only draft models have keys of token pairs"
    rows = np.asarray(words[: tokens * width], dtype="<u4").reshape(tokens, width)
    hashes = []
    for page in [rows] if page_size is None else np.split(rows, range(page_size, tokens, page_size)):
        digest = hashlib.sha256((digest or b"") + page.tobytes()).digest()
        hashes.append(digest.hex())
    return hashes[0] if page_size is None else hashes[:tokens]


def install() -> None:
    """Call in an engine's first process."""
    _follow_threads()
    torch.cuda.cudart = lambda: SimpleNamespace(
        cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0
    )
    if native := find_module("sglang.srt.mem_cache.cpp_utils.native_hash"):
        native._load_native_hash_module = lambda: SimpleNamespace(get_hash=_hash_pages)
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
        elif module.__name__.endswith(_CONTROLLER):
            module.Queue = _TurnQueue
