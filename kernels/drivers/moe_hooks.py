"""Calls the MoE LoRA kernels through the hooks that SGLang's MoE runner calls."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ...cases.types import Model
from ...models.sites import Site
from ..bridge.features import Absent, find


def builder() -> Any:
    build_hooks = find("build_lora_hooks", "sglang.srt.lora.lora_moe_runners")
    if build_hooks is None:
        raise Absent("this release has no MoE LoRA hooks", "build_lora_hooks")
    return build_hooks


def add_updates(
    model: Model,
    sites: list[Site],
    lora_info: Callable[[], Any],
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    routing_weights: torch.Tensor,
    experts: torch.Tensor,
) -> list[torch.Tensor]:
    """`lora_info` is called late, since a release with no hooks cannot give one either."""
    build_hooks, info = builder(), lora_info()
    if model.fused_shared_expert:
        # As the wrapper reports it for a base layer that counts its shared expert.
        info = dataclasses.replace(info, num_experts=model.experts + 1)
    hooks = build_hooks(inputs[0], info, experts)
    for site, hidden, output in zip(sites, inputs, outputs, strict=True):
        hook = hooks.after_gate_up if site.split == "outputs" else hooks.after_down
        if hook:
            hook(hidden, output, routing_weights, experts)
    return outputs
