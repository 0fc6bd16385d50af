"""Writes a case's checkpoint and adapters, and gives the arguments of its server."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ....cases import events
from ....cases.adapter_files import adapter_name
from ....cases.types import EngineCase, Flaw
from ....models.registry import family_of, hf_config
from ... import debugger
from ...bridge import adapters, models, runtime
from ...bridge.features import Absent, find_module, need
from ...stand_ins import cache_tiers, gpu_engine, speculation


def adapter_folder(case: EngineCase, folder: Path, index: int, flaw: Flaw | None = None) -> str:
    path = folder / f"{adapter_name(index)}-{flaw or 'adapter'}"
    if not path.exists():
        adapters.write(case, index, path, flaw)
    return str(path)


def _model_folder(case: EngineCase, folder: Path) -> str:
    module = family_of(case.model).sglang.module
    if find_module(module) is None:
        raise Absent(f"this release has no {case.model.family} model", module)
    path = folder / "model"
    path.mkdir()
    (path / "config.json").write_text(json.dumps(hf_config(case.model, case.server.dtype)))
    save_file(dict(models.checkpoint_tensors(case)), path / "model.safetensors")
    return str(path)


def _spelling(*names: str) -> str:
    """The one that this release has. Otherwise the first, so that the release is said to lack it."""
    return next((name for name in names if name in runtime.server_fields()), names[0])


def _lora_arguments(case: EngineCase, folder: Path) -> dict[str, Any]:
    server, engine = case.server, case.engine
    if server.backend not in need("LORA_SUPPORTED_BACKENDS", "sglang.srt.lora.backend.lora_registry"):
        raise Absent(f"this release has no {server.backend} backend", "LORA_SUPPORTED_BACKENDS")
    at_startup = [
        {"lora_name": adapter_name(i), "lora_path": adapter_folder(case, folder, i), "pinned": adapter.pinned}
        for i, adapter in enumerate(case.adapters)
        if adapter.at_startup
    ]
    return {
        "enable_lora": True,
        "lora_paths": at_startup,
        "lora_backend": server.backend,
        "max_lora_chunk_size": server.chunk,
        "max_lora_rank": 0 if server.targets == "inferred" else server.max_rank,
        "lora_target_modules": sorted(adapters.target_modules(case) or ()),
        _spelling("max_device_loras", "max_loras_per_batch"): server.slots,
        _spelling("max_host_loras", "max_loaded_loras"): engine.host_slots,
        _spelling("device_lora_eviction_policy", "lora_eviction_policy"): server.eviction,
        "lora_use_virtual_experts": server.virtual_experts,
        "experts_shared_outer_loras": server.declare_shared_outer,
        "lora_strict_loading": server.strict_loading,
        "enable_lora_overlap_loading": engine.overlap_loading,
        # The scheduler reads the real clock, so only a threshold that has always passed replays.
        "lora_drain_wait_threshold": 1e-9 if engine.drainer else 0,
        "moe_runner_backend": "lora_triton" if server.backend == "triton_v2" else "triton",
    }


def _layout_arguments(case: EngineCase) -> dict[str, Any]:
    layout = case.layout
    arguments = {"tp_size": layout.tp, "ep_size": layout.ep, "pp_size": case.engine.pp}
    if layout.dp == 1:
        return arguments
    if "enable_dp_attention" in runtime.server_fields():
        return arguments | {"dp_size": layout.dp, "enable_dp_attention": True}
    return arguments | {"attn_dp_size": layout.dp}


def _scheduler_arguments(case: EngineCase) -> dict[str, Any]:
    engine = case.engine
    return {
        "context_length": engine.context,
        "max_total_tokens": engine.kv_tokens,
        "page_size": engine.page_size,
        # SGLang shares both of these out among the DP ranks.
        "chunked_prefill_size": (engine.prefill_chunk or 2048) * case.layout.dp,
        "max_running_requests": (engine.most_running or 32) * case.layout.dp,
        "enable_mixed_chunk": engine.mixed_chunk,
        "disable_radix_cache": engine.prefix_cache == "none",
        "disable_overlap_schedule": not engine.overlap_scheduler,
    }


def _tier_arguments(case: EngineCase, folder: Path) -> dict[str, Any]:
    cache_tiers.install()
    arguments = {
        "enable_hierarchical_cache": True,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "layer_first",
    }
    if case.engine.prefix_cache == "host":
        return arguments
    os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"] = str(folder / "storage")
    return arguments | {
        "hicache_storage_backend": "file",
        "hicache_storage_prefetch_policy": "wait_complete",
        # By default, no prompt below 256 tokens is looked for in the storage.
        "hicache_storage_backend_extra_config": json.dumps({"prefetch_threshold": 1}),
    }


def _graph_arguments(case: EngineCase) -> dict[str, Any]:
    decode, prefill, fields = case.server.graph_batch, case.server.graph_tokens, runtime.server_fields()
    arguments: dict[str, Any] = {
        _spelling("cuda_graph_max_bs_decode", "cuda_graph_max_bs"): decode,
        _spelling("disable_decode_cuda_graph", "disable_cuda_graph"): not decode,
        _spelling("cuda_graph_max_bs_prefill", "piecewise_cuda_graph_max_tokens"): prefill,
        _spelling("disable_prefill_cuda_graph", "disable_piecewise_cuda_graph"): not prefill,
    }
    if prefill and "cuda_graph_backend_prefill" not in fields:
        # Such a release has only torch.compile's pieces for a prefill, and under LoRA only if told to.
        arguments["enforce_piecewise_cuda_graph"] = True
        gpu_engine.allow_compilation()
    return arguments


def _device_arguments(case: EngineCase) -> dict[str, Any]:
    if torch.cuda.is_available():
        if case.engine.drafts or case.engine.prefix_cache in ("host", "file"):
            raise Absent("speculation and the cache's tiers run on a CPU only", is_environment=True)
        attention = {} if events.attends_in_triton(case) else {"attention_backend": "torch_native"}
        return gpu_engine.arguments() | attention | _graph_arguments(case)
    if case.server.graph_batch or case.server.graph_tokens:
        raise Absent("an engine's graphs need --device cuda", is_environment=True)
    # A release that has piecewise graphs captures them on a CPU too, and cannot.
    has_them = "disable_piecewise_cuda_graph" in runtime.server_fields()
    return {"device": "cpu", "attention_backend": "torch_native", "disable_piecewise_cuda_graph": has_them}


def server_arguments(case: EngineCase, folder: Path) -> dict[str, Any]:
    runtime.set_environment(case.server)
    # The default store listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    asked = _device_arguments(case) | _layout_arguments(case) | _scheduler_arguments(case)
    if case.engine.prefix_cache in ("host", "file"):
        asked |= _tier_arguments(case, folder)
    if case.engine.drafts:
        speculation.install()
        asked |= {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": case.engine.drafts}
    if not case.engine.without_lora:
        asked |= _lora_arguments(case, folder)
    asked = {name: value for name, value in asked.items() if value}
    if lacking := sorted(asked.keys() - runtime.server_fields()):
        raise Absent(f"this release has no --{lacking[0].replace('_', '-')}", f"ServerArgs.{lacking[0]}")
    return asked | {
        "model_path": _model_folder(case, folder),
        "dtype": case.server.dtype,
        "disable_shared_experts_fusion": True,
        "skip_tokenizer_init": True,
        "random_seed": 0,
        "log_level": debugger.log_level(),
        # The suite tells a hang by itself, and a debugger may hold the scheduler for long.
        "watchdog_timeout": 1e6,
    }
