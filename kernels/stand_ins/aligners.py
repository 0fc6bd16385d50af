"""The CUDA kernels that sort routes into blocks of one expert each."""

from typing import Any

import numpy as np
import torch

from ..bridge.probes import find_module, modules_named
from .usage import StandInError, note


def _align(
    routes: torch.Tensor,
    _buckets: int,
    block: int,
    sorted_routes: torch.Tensor,
    block_experts: torch.Tensor,
    padded_count: torch.Tensor,
    *_: Any,
    **__: Any,
) -> None:
    """Like sgl_kernel's: expert -1 comes first, and blocks past the last are left unwritten."""
    note("moe-aligner")
    flat = routes.reshape(-1).numpy()
    order, experts = sorted_routes.numpy(), block_experts.numpy()
    order[:] = flat.size
    end = 0
    for expert in np.unique(flat):
        members = np.flatnonzero(flat == expert)
        blocks = -(-members.size // block)
        order[end : end + members.size] = members
        experts[end // block : end // block + blocks] = expert
        end += blocks * block
    padded_count[0] = end


def _no_jit(*_: Any, **__: Any) -> None:
    """SGLang then falls back to its own torch aligner."""
    note("moe-aligner")
    raise StandInError("SGLang's JIT-built aligner needs a GPU")


def install_for_cpu() -> None:
    for module in modules_named("moe_align_block_size"):
        module.sgl_moe_align_block_size = _align
    for module in modules_named("virtual_experts"):
        module.jit_moe_align_block_size = _no_jit
    runners = find_module("sglang.srt.lora.lora_moe_runners")

    def align_by_adapter(*args: Any, **_: Any) -> None:
        note("lora-aligner")
        # The CUDA kernel takes the naive aligner's arguments, with its three outputs before the last two.
        problem, outputs, enabled = args[:8], args[8:11], args[11]
        results = runners._naive_moe_lora_align_block_size(*problem, enabled, "cpu")
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    runners.moe_lora_align_block_size = align_by_adapter
