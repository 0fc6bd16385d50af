"""Gives the triton_v2 backend the answers of a Hopper GPU, where it asks outside LoRA's own code."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ..bridge.features import around, find, replace_everywhere
from . import tiles


def install() -> None:
    if (dense_runner := find("DenseLoraRunner", "sglang.srt.lora.dense.runner")) is None:
        return

    @around(dense_runner, "__init__")
    def initialize(stock: Any, *args: Any, **kwargs: Any) -> None:
        # The plans for cards that have none of their own would otherwise never run.
        stock(*args, **kwargs | ({"architecture": "default"} if tiles.card == tiles.OWN else {}))

    launch_shape = find("_get_launch_config_2d", "sglang.kernels.ops.moe.ep_moe_kernels")

    def launch_shape_on_hopper(*args: Any) -> Any:
        hopper = SimpleNamespace(multi_processor_count=132, max_threads_per_multi_processor=2048)
        with mock.patch.object(torch.cuda, "get_device_properties", lambda _: hopper):
            return launch_shape(*args)

    replace_everywhere({launch_shape: launch_shape_on_hopper})
