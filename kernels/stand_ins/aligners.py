"""The CUDA kernels that sort routes into blocks of one expert each."""

import functools
import itertools
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from ..bridge.features import modules_named, need_module
from ..interpreter.bounds import OutOfBounds
from ..interpreter.launches import KernelError
from .usage import StandInError, note

Ints = NDArray[Any]
_SCRATCH = 1
# SGLang catches any exception of one aligner and tries another. The real kernel would not have raised.
overruns: list[KernelError] = []


def _overrun(how: str = "writes past the buffers that it was given", what: str = "outputs") -> KernelError:
    error = KernelError("the aligner")
    error.__cause__ = OutOfBounds(how, what)
    overruns.append(error)
    return error


def _fill_blocks(routes: Ints, wanted: Ints, block: int, order: Ints, experts: Ints) -> int:
    """Returns the padded length. Blocks past it are left unwritten."""
    order[:] = routes.size
    end = 0
    for expert in np.unique(routes[wanted]):
        members = np.flatnonzero((routes == expert) & wanted)
        blocks = -(-members.size // block)
        if end + blocks * block > min(order.size, experts.size * block):
            raise _overrun()
        order[end : end + members.size] = members
        experts[end // block : end // block + blocks] = expert
        end += blocks * block
    return end


def _align(
    routes: Any,
    buckets: int,
    block: int,
    order: Any,
    experts: Any,
    length: Any,
    sums: Any,
    *_: Any,
    **__: Any,
) -> None:
    """Like sgl_kernel's, where expert -1 has blocks too, and comes first."""
    note("moe-aligner")
    if not len(length) or len(sums) <= buckets or (routes > buckets).any():
        raise _overrun()
    flat = routes.reshape(-1).numpy()
    length[0] = _fill_blocks(flat, np.ones(flat.size, dtype=bool), block, order.numpy(), experts.numpy())
    # Scratch space. If it overlaps an output, that shows.
    sums[: buckets + 1] = _SCRATCH


def _int32s(tensor: Any, count: int, name: str) -> list[int]:
    """The kernel takes a pointer to int32, whatever the tensor's dtype."""
    raw = tensor.numpy().tobytes()
    if len(raw) < 4 * count:
        raise _overrun(f"reads {count} int32 values from {len(raw)} bytes", name)
    values: list[int] = np.frombuffer(raw, np.int32, count).tolist()
    return values


def _tokens_by_slot(starts: Any, slots: Any, enabled: Any, all_slots: int, tokens: int) -> NDArray[np.bool_]:
    """The kernel's mask. It marks each segment in its slot's row, and does not stop at the row's end."""
    mask, is_enabled = np.zeros((all_slots, tokens), bool), _int32s(enabled, all_slots, "adapter_enabled")
    spans = itertools.pairwise(_int32s(starts, len(starts), "seg_indptr"))
    for slot, (start, end) in zip(_int32s(slots, len(starts) - 1, "req_to_lora"), spans, strict=True):
        if start < end and 0 <= slot < all_slots and is_enabled[slot]:
            if start < 0 or end > tokens:
                raise _overrun(f"marks tokens {start} to {end - 1} in a slot's row of {tokens}", "token_mask")
            mask[slot, start:end] = True
    return mask


def _align_by_adapter(
    routes: Any, starts: Any, slots: Any, count: int, block: int, *rest: Any, **scratch: Any
) -> None:
    """Like SGLang's JIT-built one, which leaves out disabled slots and ids that are no expert's."""
    note("lora-aligner")
    all_slots, most_routes, most_blocks, order, experts, lengths, enabled = rest[:7]
    needed = {"cumsum_buffer": all_slots * (count + 1), "token_mask": all_slots * len(routes)}
    given = ((scratch[name], size) for name, size in needed.items() if scratch.get(name) is not None)
    outputs = ((lengths, all_slots), (order, all_slots * most_routes), (experts, all_slots * most_blocks))
    if any(len(buffer) < size for buffer, size in (*outputs, *given)):
        raise _overrun()
    flat, owned = routes.reshape(-1).numpy(), _tokens_by_slot(starts, slots, enabled, all_slots, len(routes))
    real = (flat >= 0) & (flat < count)
    order, experts = (buffer[:size].view(all_slots, -1).numpy() for buffer, size in outputs[1:])
    experts[:] = -1
    for slot in range(all_slots):
        wanted = real & np.repeat(owned[slot], routes.shape[1])
        lengths[slot] = _fill_blocks(flat, wanted, block, order[slot], experts[slot])


def _align_many(routes: Any, buckets: int, *outputs: Any, has_fallback: bool = False, **options: Any) -> None:
    """Like SGLang's JIT-built one for over 1,024 experts.

    Where SGLang has a torch aligner to fall back on, an odd number of routes fails here, so that both run.
    """
    if has_fallback and routes.numel() % 2:
        raise StandInError("SGLang's JIT-built aligner needs a GPU")
    if options.get("map_invalid_experts_to_sentinel"):
        routes = routes.masked_fill((routes < 0) | (routes >= buckets - 1), -1)
    _align(routes, buckets, *outputs)


def _announcing_its_fallback(module: Any, dispatch: Any) -> Any:
    """`dispatch` tries the module's JIT-built aligner, and then its torch one."""

    @functools.wraps(dispatch)
    def announced(*args: Any, **kwargs: Any) -> Any:
        may_fail = functools.partial(_align_many, has_fallback=True)
        with mock.patch.object(module, "jit_moe_align_block_size", may_fail):
            return dispatch(*args, **kwargs)

    return announced


def install_for_cpu() -> None:
    for module in modules_named("moe_align_block_size"):
        module.sgl_moe_align_block_size = _align
    for module in modules_named("virtual_experts"):
        module.jit_moe_align_block_size = _align_many
        dispatch = getattr(module, "_align_block_size_large", None)
        if dispatch and dispatch.__module__ == module.__name__:
            module._align_block_size_large = _announcing_its_fallback(module, dispatch)
    need_module("sglang.srt.lora.lora_moe_runners").moe_lora_align_block_size = _align_by_adapter
