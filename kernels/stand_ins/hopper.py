"""Takes the triton_v2 backend past its tests for a Hopper or Blackwell GPU."""

import contextlib
import dataclasses
import re
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ..bridge.features import around, find, replace_everywhere
from . import cpu, tiles


def _capability(*_: Any) -> tuple[int, int]:
    return (10, 0) if re.search("B[23]00", tiles.card) else (9, 0)


def install() -> None:
    moe_runner = find("MoeLoraRunner", "sglang.srt.lora.moe.runner")
    dense_runner = find("DenseLoraRunner", "sglang.srt.lora.dense.runner")
    if moe_runner is None or dense_runner is None:
        return
    from_layer = moe_runner.from_layer
    architecture_of = find("architecture_for_capability", "sglang.srt.lora.utils")

    def from_disguised_layer(layer: Any, **kwargs: Any) -> Any:
        weight = layer.w2_weight
        kind, weight.__class__ = type(weight), cpu.ClaimsCuda
        try:
            with cpu.pretend_cuda(), mock.patch.object(torch.cuda, "get_device_capability", _capability):
                return from_layer(layer, **kwargs)
        finally:
            weight.__class__ = kind

    @around(dense_runner, "__init__")
    def initialize_for_tiles(stock: Any, *args: Any, **kwargs: Any) -> None:
        if tiles.card != tiles.OWN:
            kwargs["architecture"] = architecture_of(_capability()[0])
        stock(*args, **kwargs)

    geometry = find("slice_geometry", "sglang.kernels.ops.lora.common.lora_b")

    def geometry_on_cpu(offsets: Any, block: int, device: Any, *args: Any, **kwargs: Any) -> Any:
        idle_gpu = {"device": contextlib.nullcontext, "is_current_stream_capturing": lambda: False}
        with cpu.pretend_cuda(), mock.patch.multiple(torch.cuda, **idle_gpu):  # type: ignore[call-overload]
            return geometry(offsets, block, torch.device("cuda", 0), *args, **kwargs)

    launch_shape = find("_get_launch_config_2d", "sglang.kernels.ops.moe.ep_moe_kernels")

    def launch_shape_on_hopper(*args: Any) -> Any:
        hopper = SimpleNamespace(multi_processor_count=132, max_threads_per_multi_processor=2048)
        with mock.patch.object(torch.cuda, "get_device_properties", lambda _: hopper):
            return launch_shape(*args)

    latent_plan = find("_mla_plan", "sglang.srt.lora.dense.mla_correction")

    def latent_plan_on_one_stream(*args: Any) -> Any:
        plan = latent_plan(*args)
        return dataclasses.replace(plan, overlap=type(plan.overlap).NONE)

    replace_everywhere(
        {
            latent_plan: latent_plan_on_one_stream,
            launch_shape: launch_shape_on_hopper,
            geometry: geometry_on_cpu,
        }
    )
    moe_runner.from_layer = staticmethod(from_disguised_layer)
