"""What SGLang's whole engine needs to start, beyond what its layers need."""

import contextlib
import functools
import importlib
import importlib.util
import os
import pkgutil
import tempfile
from multiprocessing import resource_tracker, shared_memory
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ...models.registry import FAMILIES
from ..bridge import startup
from ..bridge.features import UTILS, around, find, find_module, need, replace_everywhere
from . import cards, gpu_engine, operators, ranks, streams
from .usage import note

_RUST_TREE = "sglang.srt.mem_cache.rust_tree_core"
_GIGABYTES_FREE = 8.0


def _free_memory(*_: Any, **__: Any) -> float:
    note("device-queries")
    return _GIGABYTES_FREE


def _unpadded(config: Any, *_: Any, **__: Any) -> Any:
    """On a CPU alone, SGLang pads widths for its AMX kernels, and adapters then no longer fit."""
    note("cpu-engine")
    return config


def _in_the_engines_folder(name: str) -> str:
    """A killed engine would leave the file in shared memory."""
    return str(Path(tempfile.gettempdir(), f"loads-{Path(name).name}"))


def _keep_shared_memory_private() -> None:
    def path_of(name: str) -> Path:
        return Path(tempfile.gettempdir(), f"shm-{name.lstrip('/')}")

    vars(shared_memory)["_posixshmem"] = SimpleNamespace(
        shm_open=lambda name, flags, mode: os.open(path_of(name), flags, mode),
        shm_unlink=lambda name: path_of(name).unlink(),
    )
    resource_tracker.register = resource_tracker.unregister = lambda *_: None


def _leave_threads_unbound() -> None:
    """SGLang wants a NUMA node for each rank."""
    runner = need("ModelRunner", "sglang.srt.model_executor.model_runner")
    runner.init_threads_binding, runner.local_omp_cpuid = lambda _: None, "all"
    if binding := find("init_threads_binding", "sglang.srt.utils.numa_utils"):
        replace_everywhere({binding: lambda *_, **__: "all"})


def _adapt_attention() -> None:
    backend = need("TorchNativeAttnBackend", "sglang.srt.layers.attention.torch_native_backend")
    # DP attention pads an idle rank with this length.
    backend.get_cuda_graph_seq_len_fill_value = lambda _: 1
    for home in filter(None, (family.sglang.attention_forms for family in FAMILIES.values())):
        # This backend reads keys from the cache, where only the absorbed form of latent attention puts them.
        absorbed = need("AttnForwardMethod", home).MLA
        need("AttentionBackendRegistry", home).register("torch_native", lambda *_, form=absorbed: form)


def _register_described_models_only() -> None:
    """Importing all of SGLang's models takes longer than a dozen engines."""
    wanted = {family.sglang.module.rpartition(".")[2] for family in FAMILIES.values()}
    found = pkgutil.iter_modules(importlib.import_module("sglang.srt.models").__path__)
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({module.name for module in found} - wanted)
    importlib.import_module("sglang.srt.models.registry")


def _never_build_rust() -> None:
    """In a checkout, SGLang would build its prefix tree with cargo. It has the same tree in Python."""
    os.environ["SGLANG_RUST_BUILD_MODE"] = "never"
    if not (find_module(_RUST_TREE) and importlib.util.find_spec(f"{_RUST_TREE}.mem_cache")):
        os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"


def _do_ahead() -> None:
    """What every engine would do anew, for a third of its time."""
    steps = find_module("sglang.srt.arg_groups")
    late = [f"{steps.__name__}.{step.name}" for step in pkgutil.iter_modules(steps.__path__)] if steps else []
    for name in (
        *late,
        "sglang.srt.dllm.algorithm",
        "sglang.srt.function_call.function_call_parser",
        "sglang.srt.managers.tp_worker",
        f"{_RUST_TREE}.adapter",
        "sglang.srt.mem_cache.unified_cache.unified_tree_core",
    ):
        # An engine that needs a module which fails here meets the failure again, and reports it.
        with contextlib.suppress(Exception):
            find_module(name)
    if patch := find("monkey_patch_vllm_parallel_state", "sglang.srt.distributed.parallel_state"):
        patch()
        patch(reverse=True)
    if load_plugins := find("load_plugins", "sglang.srt.plugins"):
        load_plugins()


@functools.cache
def prepare_http_server() -> None:
    """Its imports would take most of each server's time. One that fails here fails again in the server."""
    with contextlib.suppress(Exception):
        find_module("sglang.srt.entrypoints.http_server")


def watch_streams() -> None:
    """Call it in the first process of an engine on a CPU. Each scheduler is then watched until it ends."""
    for_good = contextlib.ExitStack()
    # As on CUDA, the scheduler's stream then waits for each forward pass to have read its inputs.
    os.environ["SGLANG_ENABLE_WAR_BARRIER"] = "1"

    @around(need("Scheduler", "sglang.srt.managers.scheduler"), "__init__")
    def init(stock: Any, *args: Any, **kwargs: Any) -> None:
        for_good.enter_context(operators.watching())
        stock(*args, **kwargs)
        # As a server's warm-up does.
        streams.synchronize()


def _on_a_cpu() -> None:
    _leave_threads_unbound()
    replacements = {
        need("get_available_gpu_memory", *UTILS): _free_memory,
        find("adjust_config_with_unaligned_cpu_tp", "sglang.srt.configs.update_config"): _unpadded,
    }
    replace_everywhere(replacements)


@functools.cache
def install(device: str = "cpu") -> None:
    """For good: a worker that has done this runs engines only."""
    startup.layer_level_only.close()
    _register_described_models_only()
    _never_build_rust()
    importlib.import_module("sglang.srt.entrypoints.engine")
    _do_ahead()
    _keep_shared_memory_private()
    if path_for := find("shm_path_for", "sglang.srt.managers.load_snapshot"):
        replace_everywhere({path_for: _in_the_engines_folder})
    _adapt_attention()
    ranks.time_copies(device)
    if device == "cpu":
        _on_a_cpu()
        cards.questions().search_new_modules()
    else:
        gpu_engine.store_keys_apart()
        # Its algorithms for indexing wait for the GPU, which a graph cannot.
        torch.use_deterministic_algorithms(False)
