"""Surrounds LoRA's GPU buffers with bands of a known byte, so that a stray write near one shows."""

import functools
import os
import sys
from typing import Any

import torch

# A multiple of every alignment that a kernel may assume.
_BAND = 4096
_FILL = 0xA5
_guarded: list[tuple[torch.Tensor, str]] = []


def guard(tensor: torch.Tensor, name: str, word: int = 1) -> torch.Tensor:
    """The band behind the tensor starts at the next multiple of `word` bytes."""
    # compute-sanitizer sees more, reads too, but only if each tensor is an allocation of its own.
    if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:
        return tensor
    if not tensor.is_cuda or not tensor.numel() or torch.cuda.is_current_stream_capturing():
        return tensor
    memory = tensor.new_full((-(-tensor.nbytes // word) * word + 2 * _BAND,), _FILL, dtype=torch.uint8)
    _guarded.append((memory, f"{name}, of shape {list(tensor.shape)}"))
    return memory[_BAND : _BAND + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _guarding(factory: Any) -> Any:
    @functools.wraps(factory)
    def allocate(*args: Any, **kwargs: Any) -> Any:
        tensor, caller = factory(*args, **kwargs), sys._getframe(1)
        module = caller.f_globals.get("__name__", "")
        ours = "lora" in module or module.endswith(("virtual_experts", "moe_align_block_size"))
        if not (ours and tensor.is_contiguous()):
            return tensor
        # The base model's aligner pads in whole 16-byte words, which torch's allocator always has room for.
        word = 16 if module.endswith("moe_align_block_size") else 1
        return guard(tensor, f"a buffer from {caller.f_code.co_name}", word)

    return allocate


def install() -> None:
    # torch lists its factories once, by identity, to honour `with torch.device(...)`.
    torch.utils._device._device_constructors()
    for name in ("empty", "zeros", "full", "empty_like", "zeros_like"):
        setattr(torch, name, _guarding(getattr(torch, name)))


def first_breach() -> str | None:
    """Also forgets the buffers of the case that has just run."""
    checked = _guarded[:]
    _guarded.clear()
    if not checked:
        return None
    bands = torch.stack([band for memory, _ in checked for band in (memory[:_BAND], memory[-_BAND:])])
    breached = (bands != _FILL).any(dim=1).tolist()
    return checked[breached.index(True) // 2][1] if any(breached) else None
