"""Runs one case in this process, as one rank or as each sampled rank in turn."""

import contextlib
import os
from typing import Any

import torch
import triton

from ..cases.observations import Observation
from ..cases.types import Adapter, Case, Model, ServingCase
from ..models.registry import FAMILIES
from .bridge import failures, runtime
from .bridge.features import modules_named
from .checks import RUNS
from .cuda import compiler, gpu
from .interpreter import launches, releases
from .monitors import hazards, logs, tracer, watchdog
from .place import Place
from .stand_ins import aligners, ranks, streams, usage

_BUSIEST_KERNELS = (
    "fused_moe_lora_kernel",
    "virtual_experts",
    "fused_moe_triton_kernels",
    "embedding_lora_a",
    "sgemm_lora_a",
    "sgemm_lora_b",
    "qkv_lora_b",
    "gate_up_lora_b",
    "chunked_sgmv_shrink",
    "chunked_sgmv_expand",
)


def install_speed_up(device: str) -> bool:
    if is_possible := device == "cpu" and releases.is_accelerated(triton.__version__):
        # Even importing it touches private names.
        from .interpreter import speedup

        speedup.install()
    return is_possible


def prepare(device: str, stock: bool) -> dict[str, str]:
    """Readies a new worker, and says what it runs on."""
    # After a fork torch rebuilds its thread pool on first use, and two loader threads would race to do so.
    torch.set_num_threads(1)
    logs.keep_warnings()
    tracer.begin()
    hazards.begin()
    environment = {"torch": str(torch.__version__), "triton": triton.__version__}
    if device == "cuda":
        return environment | gpu.description()
    return environment | {"interpreter": "accelerated" if not stock and install_speed_up(device) else "stock"}


def observe(case: Case, place: Place) -> Observation:
    seen = Observation()

    def note_launch(kernel: Any, arguments: dict[str, Any]) -> None:
        seen.launches += 1
        seen.specialisations.add(compiler.specialisation(kernel, arguments))

    def progress() -> object:
        return (
            seen.launches,
            launches.current_program(),
            len(seen.tensors),
            len(seen.shapes),
            len(seen.states),
        )

    launches.listeners[:] = [note_launch]
    usage.begin_case()
    streams.begin_case()
    ranks.begin_case(case)
    aligners.overruns.clear()
    # A worker that forks engines must leave CUDA alone.
    uses_gpu = place.device == "cuda" and not case.kind.starts_engine
    if uses_gpu:
        gpu.begin_case()
    # An engine's processes look out for themselves. On a GPU its worker's imports need a heartbeat too.
    is_watched = place.device == "cuda" or not case.kind.starts_engine
    watch = watchdog.watching(progress, place, os.getpid()) if is_watched else contextlib.nullcontext()
    try:
        with watch:
            if uses_gpu and place.gpus:
                torch.cuda.set_device(place.gpus[place.rank])
            RUNS[case.check](case, place, seen)
        if aligners.overruns:
            raise aligners.overruns[0]
    except (Exception, watchdog.Spinning) as error:
        seen.stop = failures.stop_for(error, place.root, place.rank, None, may_refuse=False)
    seen.stand_ins |= usage.used
    seen.warnings = logs.take_warnings()
    tracer.take(seen)
    hazards.take(seen)
    if uses_gpu:
        gpu.finish_case(seen, place.rank)
    seen.spoiled |= bool(seen.stop and seen.stop.kind == "hang")
    return seen


def warm_up(place: Place) -> None:
    """Whatever a first case imports and builds is then shared by every worker. No kernel is launched."""
    for name, family in FAMILIES.items():
        if family.pool_only:
            continue
        layer = family.layer_kinds[0]
        experts = 1 if layer.ffn == "moe" else 0
        model = Model(name, (layer,), experts=experts, top_k=experts)
        seen = observe(ServingCase("slicing", model, adapters=(Adapter(targets=("o_proj",)),)), place)
        tracer.keep_imports_of(seen)
    runtime.leave()
    launches.parse_ahead(module for name in _BUSIEST_KERNELS for module in modules_named(name))
