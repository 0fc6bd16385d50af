"""What SGLang's whole engine needs on a GPU, where `sgl_kernel` and FlashInfer may be missing."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from types import SimpleNamespace
from typing import Any

from ..bridge.features import around, find, replace_everywhere
from ..cuda import forking, gpu
from . import packages

# Marlin's number for its weights' type, which is a row of bit fields: 4 bits, a bias of 8, and IEEE's NaNs.
_UNSIGNED_NIBBLES = 4 << 8 | 8 << 17 | 1 << 50


def _same_memory(tensor: Any) -> Any:
    """sgl_kernel's gives a tensor that does not own its memory. This one keeps a graph's outputs alive."""
    return tensor.detach()


def supply_missing_names() -> None:
    """Call before SGLang is imported."""
    if not importlib.util.find_spec("sgl_kernel"):
        os.environ["SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK"] = "1"
        packages.supplied["sgl_kernel.weak_ref_tensor"] = _same_memory
        packages.supplied["sgl_kernel.utils.is_arch_support_pdl"] = lambda: False
        packages.supplied["sgl_kernel.scalar_type.scalar_types.uint4b8"] = SimpleNamespace(
            id=_UNSIGNED_NIBBLES
        )


def store_keys_apart() -> None:
    """Some models have CUDA's rotation write to the KV cache too, which its torch form cannot."""
    homes = ("sglang.srt.layers.attention.fused_set_kv_buffer", "sglang.srt.models.utils")
    if is_fused := find("enable_fused_set_kv_buffer", *homes):
        replace_everywhere({is_fused: lambda *_: False})


def arguments() -> dict[str, Any]:
    """Backends that need nothing but Triton and torch."""
    return {
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "moe_runner_backend": "triton",
        "disable_custom_all_reduce": True,
    }


def run_on(gpus: Sequence[int]) -> None:
    """Call it before an engine starts. Each rank then sees its own GPU alone, which several may share."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[index] if visible else str(index) for index in gpus]
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(names), SGLANG_ONE_VISIBLE_DEVICE_PER_PROCESS="1")
    # Other engines take and free memory on the same GPU, between one rank's look and the next's.
    os.environ["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"


def allow_compilation() -> None:
    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    importlib.import_module("torch._dynamo").config.disable = False


def start_cuda_in_schedulers_only() -> None:
    """No fork survives CUDA, so from now on an engine's other processes get their answers from a stand-in."""
    answering = contextlib.ExitStack()
    answering.enter_context(forking.answering_queries())

    @around(BaseProcess, "run")
    def run(stock: Any, process: BaseProcess) -> None:
        if "scheduler" in getattr(vars(process)["_target"], "__name__", ""):
            answering.close()
            gpu.share_among_ranks()
        stock(process)
