"""The CUDA kernels that sort routes into blocks of one expert each. Like those, they see pointers, not tensors."""

import functools
import itertools
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from ..bridge.features import modules_named, need_module
from ..interpreter.bounds import OutOfBounds
from ..interpreter.launches import KernelError
from .elementwise import at_its_pointer
from .usage import StandInError, note

Ints = NDArray[Any]
_SCRATCH = 1
_WARP, _MOST_THREADS = 32, 1024
_WRAPPER_HOMES = (
    "sglang.kernels.ops.lora.moe.moe_lora_align",
    "sglang.kernels.ops.moe.moe_lora_align",
    "sglang.jit_kernel.moe_lora_align",
)
# SGLang catches any exception of one aligner and tries another. The real kernel would not have raised.
overruns: list[KernelError] = []


def _overrun(how: str, what: str) -> KernelError:
    error = KernelError("the aligner")
    error.__cause__ = OutOfBounds(how, what)
    overruns.append(error)
    return error


def _memory(tensor: Any, count: int, name: str, dtype: Any = torch.int32) -> Ints:
    """What lies at the tensor's pointer, whatever its strides and its dtype."""
    if tensor.nbytes < count * dtype.itemsize:
        raise _overrun(f"takes {count} values from {tensor.nbytes} bytes of {name}", name)
    raw = at_its_pointer(tensor).view(-1).view(torch.uint8)
    values: Ints = raw[: count * dtype.itemsize].view(dtype).numpy()
    return values


def _fill_blocks(routes: Ints, wanted: Ints, block: int, order: Ints, experts: Ints) -> int:
    """Returns the padded length. Nothing else is written."""
    end = 0
    for expert in np.unique(routes[wanted]):
        # Threads race for their places within an expert's blocks.
        members = np.flatnonzero((routes == expert) & wanted)[::-1]
        blocks = -(-members.size // block)
        if end + blocks * block > min(order.size, experts.size * block):
            raise _overrun("writes past the buffers that it was given", "outputs")
        order[end : end + members.size] = members
        experts[end // block : end // block + blocks] = expert
        end += blocks * block
    return end


def _align(ids: Any, buckets: int, block: int, *rest: Any, **options: bool) -> None:
    """Like sgl_kernel's. Expert -1 has the first bucket."""
    note("moe-aligner")
    order, experts = (_memory(tensor, tensor.numel(), "outputs") for tensor in rest[:2])
    length, sums, pads, ignores_invalid = (*rest[2:], False, False)[:4]
    routes = _memory(ids, ids.numel(), "topk_ids", ids.dtype)
    has_no_bucket = (routes < -1) | (routes >= buckets - 1)
    if options.get("map_invalid_experts_to_sentinel"):
        routes = np.where(has_no_bucket, -1, routes)
    elif has_no_bucket.any():
        raise _overrun(f"counts expert {routes[has_no_bucket][0]} in {buckets} buckets", "topk_ids")
    if pads or options.get("pad_sorted_token_ids"):
        order[:] = routes.size
    if options.get("pad_expert_ids"):
        experts[:] = -1
    counts = [_fill_blocks(routes, routes >= (0 if ignores_invalid else -1), block, order, experts)]
    if options.get("write_inactive_prefix_count"):
        counts.append(-(-int((routes < 0).sum()) // block))
    _memory(length, len(counts), "outputs")[:] = counts
    # Scratch space. If it overlaps an output, that shows.
    _memory(sums, buckets + 1, "outputs")[:] = _SCRATCH


def _tokens_of(slot: int, starts: Any, slots: Any, tokens: int) -> NDArray[np.bool_]:
    """The kernel marks each of the slot's segments in the slot's row, and does not stop at the row's end."""
    row = np.zeros(tokens, bool)
    spans = itertools.pairwise(_memory(starts, len(starts), "seg_indptr"))
    for owner, (start, end) in zip(_memory(slots, len(starts) - 1, "req_to_lora"), spans, strict=True):
        if owner == slot and start < end:
            if start < 0 or end > tokens:
                raise _overrun(f"marks tokens {start} to {end - 1} in a slot's row of {tokens}", "token_mask")
            row[start:end] = True
    return row


def _align_by_adapter(ids: Any, starts: Any, slots: Any, count: int, block: int, *rest: Any) -> None:
    """Like SGLang's JIT-built one. It skips ids that are no expert's, and leaves a disabled slot unwritten."""
    note("lora-aligner")
    all_slots, most_routes, most_blocks, order, experts, lengths, enabled, listed, local, sums, mask = rest
    if count > _MOST_THREADS - _WARP:
        raise _overrun(f"has no thread for each of {count} experts", "topk_ids")
    routes = _memory(ids, ids.numel(), "topk_ids", ids.dtype)
    if local is not None:
        routes = np.where(
            (routes >= 0) & (routes < count), _memory(local, count, "expert_map")[routes % count], -1
        )

    def row(tensor: Any, slot: int, size: int, name: str = "outputs") -> Ints:
        return _memory(tensor, (slot + 1) * size, name)[slot * size :]

    for slot in _memory(listed, all_slots, "lora_ids").tolist():
        if slot == -1 or not row(enabled, slot, 1, "adapter_enabled")[0]:
            continue
        owned = row(mask, slot, len(ids), "token_mask")[:] = _tokens_of(slot, starts, slots, len(ids))
        wanted = (routes >= 0) & (routes < count) & np.repeat(owned, ids.shape[1])
        own_order, own_experts = row(order, slot, most_routes), row(experts, slot, most_blocks)
        own_order[:], own_experts[:], row(sums, slot, count + 1)[:] = routes.size, -1, _SCRATCH
        row(lengths, slot, 1)[:] = _fill_blocks(routes, wanted, block, own_order, own_experts)


def _align_or_fail(ids: Any, *rest: Any, **options: bool) -> None:
    """Where SGLang has a torch aligner to fall back on, an odd number of routes fails, so that both run."""
    if ids.numel() % 2:
        raise StandInError("SGLang's JIT-built aligner needs a GPU")
    _align(ids, *rest, **options)


def _announcing_its_fallback(module: Any, dispatch: Any) -> Any:
    """`dispatch` tries the module's JIT-built aligner, and then its torch one."""

    @functools.wraps(dispatch)
    def announced(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(module, "jit_moe_align_block_size", _align_or_fail):
            return dispatch(*args, **kwargs)

    return announced


def install_for_cpu() -> None:
    for module in modules_named("moe_align_block_size"):
        module.sgl_moe_align_block_size = _align
    for module in modules_named("virtual_experts"):
        module.jit_moe_align_block_size = _align
        dispatch = getattr(module, "_align_block_size_large", None)
        if dispatch and dispatch.__module__ == module.__name__:
            module._align_block_size_large = _announcing_its_fallback(module, dispatch)
    wrapper = need_module(*_WRAPPER_HOMES)
    wrapper._jit_moe_align_module = lambda *_: SimpleNamespace(moe_lora_align_block_size=_align_by_adapter)
    runners = need_module("sglang.srt.lora.lora_moe_runners")
    runners.moe_lora_align_block_size = wrapper.moe_lora_align_block_size
