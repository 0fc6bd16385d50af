"""Imports the SGLang under test, with the stand-ins that the device needs."""

import contextlib
import functools
import importlib
import logging
import os
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from ...models.registry import FAMILIES
from ..cuda import gpu
from ..interpreter import launches
from ..monitors import debugger, leaks
from ..stand_ins import (
    aligners,
    attention,
    collectives,
    cpu,
    elementwise,
    gpu_engine,
    hopper,
    native_experts,
    native_ops,
    packages,
    ranks,
    scheduler,
    tiles,
    vision,
)
from . import bytecode, gloo, load_errors, requirements
from .features import MovedSeam, find_module

_MANAGER = "sglang.srt.lora.lora_manager"
_RUNNER = "sglang.srt.model_executor.model_runner"
_MOE_KERNEL_HOMES = ("sglang.kernels.ops.lora.moe", "sglang.kernels.ops.moe", "sglang.srt.lora.triton_ops")
# SGLang imports these on first use. Done once here, every forked rank inherits them.
_IMPORTED_LATE = (
    "sglang.srt.lora.lora_moe_runners",
    "sglang.srt.lora.backend.triton_backend",
    "sglang.srt.lora.backend.chunked_backend",
    "sglang.srt.lora.backend.torch_backend",
    "sglang.srt.managers.schedule_batch",
    "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size",
    "sglang.srt.layers.moe.fused_moe_triton.moe_align_block_size",
    "torch.testing._internal.distributed.fake_pg",
    "numpy.ma",
    *(
        f"{home}.{name}"
        for home in _MOE_KERNEL_HOMES
        for name in ("virtual_experts", "fused_moe_lora_kernel")
    ),
)

# Closing it undoes the stand-ins that an engine does without.
layer_level_only = contextlib.ExitStack()


class CannotImport(Exception):
    """SGLang's own import failed. Any other exception here is about the suite's bridge."""


def _accept_older_configs() -> None:
    """Older releases register config names that transformers has since taken.

    They also inherit constructors, which transformers has since begun to replace.
    """
    from transformers import AutoConfig, PretrainedConfig

    register = AutoConfig.register

    def lenient(name: str, config: Any, exist_ok: bool = False) -> None:
        register(name, config, exist_ok=True)

    def keep_constructor(kind: Any, *args: Any, **kwargs: Any) -> None:
        constructor = kind.__init__
        on_subclass(kind, *args, **kwargs)
        if constructor.__module__.startswith("sglang") and constructor.__code__.co_filename.endswith(".py"):
            kind.__init__ = constructor

    AutoConfig.register = staticmethod(lenient)
    # A transformers with no hook of its own leaves constructors alone.
    if "__init_subclass__" in vars(PretrainedConfig):
        on_subclass = PretrainedConfig.__init_subclass__.__func__
        PretrainedConfig.__init_subclass__ = classmethod(keep_constructor)


def _skip_repeated_work() -> None:
    """Both would take a sixth of a small case: a log line that nobody reads, and ServerArgs' type hints."""
    from transformers import PretrainedConfig

    PretrainedConfig.__repr__ = object.__repr__
    fields = msgspec.structs.fields
    by_class = functools.cache(fields)
    msgspec.structs.fields = lambda kind: by_class(kind) if isinstance(kind, type) else fields(kind)  # type: ignore[assignment]


def _share_no_lock_with_forks() -> None:
    """tqdm's own is one for all processes. A rank that was killed with it would hang every later load."""
    importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())


def import_sglang(root: Path, device: str, cache: Path) -> None:
    """The device "compiler" is a CPU on which nothing is interpreted."""
    warnings.simplefilter("ignore")
    if debugger.shows_output:
        logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s: %(message)s")
    # Masked-off lanes may hold anything.
    np.seterr(all="ignore")
    torch.set_num_threads(1)
    # After a fork torch makes a new thread pool on first use, and SGLang's loader threads would race for that.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    sys.path.insert(0, str(root))
    _share_no_lock_with_forks()
    bytecode.install(root, device, cache)
    ranks.order_sets()
    packages.install()
    elementwise.install()
    _accept_older_configs()
    _skip_repeated_work()
    if device == "cpu":
        launches.install()
        cpu.answer_as_a_gpu()
        gloo.share_one_device()
    if device == "cuda":
        gpu.prepare_torch()
        gpu_engine.supply_missing_names()
    else:
        cpu.prepare_torch()
    try:
        importlib.import_module("sglang")
        # As a server does. Some commits have a cycle of imports that only this order gets through.
        with contextlib.suppress(Exception):
            find_module(_RUNNER)
        manager = find_module(_MANAGER)
    except BaseException as error:
        raise CannotImport(requirements.explained(error, root)) from error
    if manager is None:
        raise MovedSeam(f"there is no module {_MANAGER}")
    origin = Path(sys.modules["sglang"].__file__ or "").resolve()
    if origin.parent != (root / "sglang").resolve():
        raise CannotImport(f"Python imported SGLang from {origin.parent}, not from the target")
    if device == "compiler":
        return
    families = [family.sglang for family in FAMILIES.values()]
    of_models = [name for family in families for name in (*family.imported_late, family.module)]
    for name in (*_IMPORTED_LATE, *of_models):
        # A case that needs a module which fails here meets the failure again, and reports it.
        with contextlib.suppress(Exception):
            find_module(name)
    with contextlib.suppress(Exception):
        scheduler.read_defaults()
    attention.install(layer_level_only)
    for tower in filter(None, (family.vision_tower for family in families)):
        vision.install(tower, layer_level_only)
    # On a GPU, an engine has SGLang's own NCCL wrapper.
    collectives.install(layer_level_only if device == "cuda" else contextlib.ExitStack())
    tiles.install(device)
    load_errors.keep()
    leaks.watch()
    if device == "cpu":
        cpu.adapt_sglang()
        aligners.install_for_cpu()
        elementwise.adapt_first_moe_runner()
        native_experts.install()
        hopper.install()
    else:
        gpu.adapt_sglang()
        native_ops.install()
    # This fills every `torch.empty` with NaN or the largest integer, so reading it cannot go unseen.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_grad_enabled(False)
