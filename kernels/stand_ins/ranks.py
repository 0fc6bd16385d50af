"""Makes ranks differ as real ones do, in the ways that a case states. Odd ranks differ from even ones.

Left alone they would not: they are forks of one process, with its hash seed, and they run in step.
"""

import builtins
import itertools
import time
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ...cases.lora_code import is_lora_module
from ...cases.types import Case, Engine, Server
from ..bridge.callers import caller
from ..bridge.features import around, need, sglang_modules
from .usage import note

_CLOCKS = ("time", "monotonic", "perf_counter")
_SECONDS_FOR_A_READING = 1e-6

_server, _engine = Server(), Engine()
# How many batches this rank's scheduler has planned, empty ones too.
plans = 0


def begin_case(case: Case) -> None:
    global _server, _engine
    _server, _engine = getattr(case, "server", Server()), getattr(case, "engine", Engine())


def _if_odd(difference: int) -> int:
    if difference and dist.is_initialized() and dist.get_rank() % 2:
        note("rank-skew")
        return difference
    return 0


def _in_order(values: Any) -> Any:
    depends_on_the_seed = isinstance(values, set | frozenset) and any(isinstance(one, str) for one in values)
    return list(values)[::-1] if depends_on_the_seed and _if_odd(not _server.same_set_order) else values


def _pop(values: Any) -> Any:
    if (ordered := _in_order(values)) is values:
        return values.pop()
    values.remove(ordered[0])
    return ordered[0]


def order_sets() -> None:
    """`bridge/rewriting.py` has LoRA's code call these."""
    vars(builtins).update(__in_order__=_in_order, __pop__=_pop)


def time_copies(device: str) -> None:
    """When LoRA's code asks whether a copy has ended, the case answers, on a GPU too."""

    @around(need("Scheduler", "sglang.srt.managers.scheduler"), "get_next_batch_to_run")
    def plan(stock: Any, *args: Any, **kwargs: Any) -> Any:
        global plans
        plans += 1
        return stock(*args, **kwargs)

    @around(getattr(torch, device).Event, "query")
    def query(stock: Any, event: Any) -> Any:
        if not caller().is_lora:
            return stock(event)
        note("copy-events")
        if plans < vars(event).setdefault("ends", plans + _engine.copy_takes + _if_odd(_engine.copy_lag)):
            return False
        event.synchronize()
        return True


def give_each_a_clock() -> None:
    """For LoRA's code and for the scheduler's, an iteration takes a second."""
    start, readings = time.monotonic(), itertools.count()

    def now() -> float:
        seconds = plans * (1 + _if_odd(_engine.clock_gain) / 100)
        return start + seconds + next(readings) * _SECONDS_FOR_A_READING

    stepped = SimpleNamespace(**vars(time) | dict.fromkeys(_CLOCKS, now))
    clocks = {id(time): stepped} | {id(getattr(time, name)): now for name in _CLOCKS}
    for module in sglang_modules():
        if is_lora_module(module.__name__) or module.__name__.endswith(("time_stats", "managers.scheduler")):
            vars(module).update({name: clocks[id(v)] for name, v in vars(module).items() if id(v) in clocks})
