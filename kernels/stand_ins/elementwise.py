"""torch versions of small operators from packages that may be missing. None of them touches an adapter."""

import asyncio
from typing import Any

import orjson
import torch

from ..bridge.features import find_module
from . import packages
from .usage import note


def at_its_pointer(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as a CUDA kernel that takes no strides sees it."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def _silu_and_mul(gate_up: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    note("elementwise")
    gate, up = at_its_pointer(gate_up).float().chunk(2, dim=-1)
    result = (torch.nn.functional.silu(gate) * up).to(gate_up.dtype)
    return result if out is None else at_its_pointer(out).copy_(result)


def _moe_sum(routes: torch.Tensor, out: torch.Tensor, scale: Any = 1.0) -> None:
    note("elementwise")
    at_its_pointer(out).copy_(at_its_pointer(routes).float().sum(dim=1) * scale)


def adapt_first_moe_runner() -> None:
    """The first MoE LoRA runner has a branch for CPUs that cannot work. Its branch for XPUs calls SiLU alone."""
    with_lora = find_module("sglang.srt.lora.lora_moe_runners")
    if hasattr(with_lora, "TritonRunnerCoreWithLoRA"):
        for module in (with_lora, find_module(with_lora.TritonRunnerCore.__module__)):
            module._is_xpu, module.silu_and_mul = True, _silu_and_mul
            module.moe_sum_reduce = _moe_sum
        # Only its sum for CUDA applies the routed scaling factor.
        with_lora._is_cuda = True


def install() -> None:
    """Call before SGLang is imported."""
    packages.supplied |= {
        **{f"meteorjson.{name}": value for name, value in vars(orjson).items()},
        "setproctitle.setproctitle": lambda _: None,
        "uvloop.EventLoopPolicy": asyncio.DefaultEventLoopPolicy,
        "vllm._custom_ops.silu_and_mul": lambda out, gate_up: _silu_and_mul(gate_up, out),
        "vllm._custom_ops.moe_sum": _moe_sum,
        "sgl_kernel.silu_and_mul": _silu_and_mul,
        "sgl_kernel.moe_sum_reduce": _moe_sum,
    }
