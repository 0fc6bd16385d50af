"""What SGLang's whole engine needs on a GPU, where `sgl_kernel` and FlashInfer may be missing."""

import importlib
import os
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .. import gpu


def _same_memory(tensor: Any) -> Any:
    """sgl_kernel's gives a tensor that does not own its memory. This one keeps a graph's outputs alive."""
    return tensor.detach()


def supply_missing_names() -> None:
    if gpu.has_sgl_kernel():
        return
    os.environ["SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"] = "1"
    vars(importlib.import_module("sgl_kernel"))["weak_ref_tensor"] = _same_memory
    vars(importlib.import_module("sgl_kernel.utils"))["is_arch_support_pdl"] = lambda: False


def arguments() -> dict[str, Any]:
    """Backends that need nothing but Triton and torch, and room for other engines on the same GPU."""
    return {
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "moe_runner_backend": "triton",
        "disable_custom_all_reduce": True,
        "max_total_tokens": 8192,
        "max_running_requests": 8,
    }


def start_cuda_in_schedulers(stop_answering: Callable[[], None]) -> None:
    """No fork survives CUDA, so every other process goes on getting its answers from a stand-in."""
    stock = BaseProcess.run

    def run(process: BaseProcess) -> None:
        target = vars(process)["_target"]
        if "scheduler" in getattr(target, "__name__", ""):
            stop_answering()
            gpu.share_among_ranks()
        stock(process)

    BaseProcess.run = run  # type: ignore[method-assign, assignment]
