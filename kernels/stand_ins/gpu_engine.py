"""What SGLang's whole engine needs on a GPU, where `sgl_kernel` and FlashInfer may be missing."""

import contextlib
import importlib
import os
from multiprocessing.process import BaseProcess
from typing import Any

from .. import cuda_fork, gpu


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


def start_cuda_in_schedulers_only() -> None:
    """For good. No fork survives CUDA, so an engine's other processes get their answers from a stand-in."""
    stock, answering = BaseProcess.run, contextlib.ExitStack()
    answering.enter_context(cuda_fork.answering_queries())

    def run(process: BaseProcess) -> None:
        if "scheduler" in getattr(vars(process)["_target"], "__name__", ""):
            answering.close()
            gpu.share_among_ranks()
        stock(process)

    BaseProcess.run = run  # type: ignore[method-assign, assignment]
