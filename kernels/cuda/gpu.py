"""What a worker needs on a real GPU."""

import functools
import gc
import importlib.util
import os
import sys
from typing import Any

import torch
import triton

from ...cases.observations import Locus, Observation, Stop
from ..bridge import failures
from ..bridge.features import modules_named, need, sglang_modules
from ..interpreter import launches
from ..monitors import tracer
from . import guard_bands

_JIT_ALIGNER = ("sglang.kernels.ops.moe.moe_align", "sglang.jit_kernel.moe_align")
# Between cases. Dozens of workers may share a card.
_MOST_BYTES_KEPT = 1 << 29


def has_sgl_kernel() -> bool:
    return "sgl_kernel" in sys.modules and importlib.util.find_spec("sgl_kernel") is not None


def description() -> dict[str, str]:
    return {
        "gpu": torch.cuda.get_device_name(),
        "aligner": "sgl_kernel" if has_sgl_kernel() else "SGLang's JIT kernels",
    }


def share_among_ranks() -> None:
    """NCCL refuses two ranks on one GPU of one host. So each process is a host of its own, on loopback."""
    os.environ.update(
        NCCL_HOSTID=f"process-{os.getpid()}",
        NCCL_NET="Socket",
        NCCL_IB_DISABLE="1",
        NCCL_NVLS_ENABLE="0",
        NCCL_RAS_ENABLE="0",
    )


def prepare_torch() -> None:
    """Call before SGLang is imported."""
    stock_run = triton.JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        launches.announce(kernel, args, kwargs)
        tracer.note_launch(kernel)
        try:
            return stock_run(kernel, *args, **kwargs)
        except triton.TritonError as error:
            raise launches.KernelError(kernel.fn.__name__) from error

    triton.JITFunction.run = run
    guard_bands.install()


def adapt_sglang() -> None:
    """Call after SGLang is imported."""
    if has_sgl_kernel():
        return

    def align(*args: Any) -> None:
        # The JIT build lacks only the switch for ignoring invalid experts, which LoRA leaves off.
        need("moe_align_block_size", *_JIT_ALIGNER)(*args[:8])

    for module in modules_named("moe_align_block_size"):
        module.sgl_moe_align_block_size = align


@functools.lru_cache(maxsize=1)
def _kernel_caches(_modules_imported: int) -> list[dict[Any, Any]]:
    values = (value for module in sglang_modules() for value in list(vars(module).values()))
    return [value.kernel_cache for value in values if type(value).__name__ == "CachedKernel"]


def begin_case() -> None:
    """SGLang keeps some compiled kernels under keys that leave out what one server never changes, such as its dtype."""
    for cache in _kernel_caches(len(sys.modules)):
        cache.clear()


def _give_memory_back() -> bool:
    """torch would keep all that the largest case took. False if much of it is still in use."""
    if torch.cuda.memory_reserved() > _MOST_BYTES_KEPT:
        gc.collect()
        torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() <= _MOST_BYTES_KEPT


def finish_case(seen: Observation, rank: int) -> None:
    """A kernel's fault shows only at the next wait, and leaves the process's CUDA context useless."""
    try:
        torch.cuda.synchronize()
        if breach := guard_bands.first_breach():
            seen.stop = Stop(
                "out-of-bounds",
                f"a kernel wrote outside {breach}",
                rank=rank,
                locus=Locus(aspect="guard band"),
            )
    except RuntimeError as error:
        seen.spoiled = True
        seen.stop = failures.device_fault(error, rank) or Stop("error", str(error), rank=rank)
    if seen.stop and seen.stop.kind in ("error", "crash"):
        # A capture that failed half-way leaves its stream capturing.
        seen.spoiled |= "captur" in seen.stop.trace
    seen.spoiled = seen.spoiled or not _give_memory_back()
