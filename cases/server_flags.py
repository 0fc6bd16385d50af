"""A case's flags and variables, under the pinned release's names, and how another release spells them."""

import json
from collections.abc import Collection
from typing import Any

from . import launches
from .adapter_files import module_names
from .quantized import format_of
from .types import ArchitectureCase, Engine, EngineCase, Server, ServingCase

# By the fields of SGLang's ServerArgs.
Flags = dict[str, Any]
# None leaves a variable unset.
Variables = dict[str, str | None]

# The flags for graphs were not renamed. These older ones come nearest.
_OLDER = launches.OLDER_NAMES | {
    "cuda_graph_bs_decode": "cuda_graph_bs",
    "cuda_graph_max_bs_decode": "cuda_graph_max_bs",
    "disable_decode_cuda_graph": "disable_cuda_graph",
    "cuda_graph_max_bs_prefill": "piecewise_cuda_graph_max_tokens",
    "disable_prefill_cuda_graph": "disable_piecewise_cuda_graph",
}


def spelled(flags: Flags, fields: Collection[str]) -> Flags:
    """Spells flags for a release whose ServerArgs has these fields. A flag that it lacks keeps its name."""
    own = {
        _OLDER[name] if name not in fields and _OLDER.get(name) in fields else name: value
        for name, value in flags.items()
    }
    if "attn_dp_size" in own and "enable_dp_attention" in fields:
        groups = own.pop("attn_dp_size")
        own |= {"dp_size": groups, "enable_dp_attention": True} if groups > 1 else {}
    if "cuda_graph_max_bs_prefill" in flags and "piecewise_cuda_graph_max_tokens" in own:
        # Such a release has only torch.compile's pieces for a prefill, and under LoRA only if told to.
        own["enforce_piecewise_cuda_graph"] = True
    return own


def pinned_names(given: Flags) -> dict[str, str]:
    """Maps the older names in a command to the pinned release's."""
    renamed = {older: name for name, older in launches.OLDER_NAMES.items()}
    return renamed | ({"dp_size": "attn_dp_size"} if given.get("enable_dp_attention") else {})


def _given(flags: Flags) -> Flags:
    return {name: value for name, value in flags.items() if value}


def target_modules(case: ServingCase) -> set[str] | None:
    if case.server.targets == "listed":
        needed = {name for adapter in case.adapters for name in module_names(case.model, adapter)}
        return set(case.server.listed_targets) or needed
    return {"all"} if case.server.targets == "all" else None


def of_model(case: ServingCase) -> Flags:
    layout = case.layout
    return _given(
        {
            "dtype": case.server.dtype,
            "tp_size": layout.tp,
            "ep_size": layout.ep,
            "attn_dp_size": layout.dp if layout.dp > 1 else None,
            "moe_dense_tp_size": 1 if case.server.whole_dense_mlps else None,
            "disable_shared_experts_fusion": True,
            **{name: True for name in case.server.switches if not name.isupper()},
        }
    )


def of_lora(case: ServingCase) -> Flags:
    """The flags that a LoRAManager reads for itself. It is handed the rank and the targets."""
    server, runner = case.server, "marlin" if case.model.packing == "marlin" else "triton"
    return _given(
        {
            "enable_lora": True,
            "lora_backend": server.backend,
            "max_lora_chunk_size": server.chunk,
            "max_device_loras": server.all_slots,
            "device_lora_eviction_policy": server.eviction,
            "lora_use_virtual_experts": server.virtual_experts,
            "experts_shared_outer_loras": server.declare_shared_outer,
            "lora_strict_loading": server.strict_loading,
            "moe_runner_backend": f"lora_{runner}" if server.backend == "triton_v2" else runner,
        }
    )


def _of_loading(case: EngineCase) -> Flags:
    # A threshold of 0 would switch the drainer off.
    threshold = float(case.engine.drain_after) or 1e-9
    return {
        "max_lora_rank": None if case.server.targets == "inferred" else case.server.max_rank,
        "lora_target_modules": sorted(target_modules(case) or ()),
        "max_host_loras": case.engine.host_slots,
        "enable_lora_overlap_loading": case.engine.overlap_loading,
        "lora_drain_wait_threshold": threshold if case.engine.drainer else None,
    }


def _of_the_cache(engine: Engine) -> Flags:
    in_memory = {
        "enable_hierarchical_cache": True,
        "hicache_io_backend": "direct",
        "hicache_mem_layout": "layer_first",
    }
    in_files = {
        "hicache_storage_backend": "file",
        "hicache_storage_prefetch_policy": "wait_complete",
        # By default, no prompt below 256 tokens is looked for in the storage.
        "hicache_storage_backend_extra_config": json.dumps({"prefetch_threshold": 1}),
    }
    by_kind: dict[str, Flags] = {
        "device": {},
        "none": {"disable_radix_cache": True},
        "host": in_memory,
        "file": in_memory | in_files,
    }
    return by_kind[engine.prefix_cache]


def _of_graphs(server: Server) -> Flags:
    return {
        "cuda_graph_max_bs_decode": server.graph_batch,
        "disable_decode_cuda_graph": not server.graph_batch,
        "cuda_graph_max_bs_prefill": server.graph_tokens,
        "disable_prefill_cuda_graph": not server.graph_tokens,
    }


def _of_the_role(engine: Engine) -> Flags:
    by_role: dict[str, Flags] = {
        "generates": {},
        # SGLang's own backend for benchmarks, which reports each transfer as done.
        "decodes": {
            "disaggregation_mode": "decode",
            "disaggregation_transfer_backend": "fake",
            "num_reserved_decode_tokens": 8,
        },
        "embeds": {"is_embedding": True},
    }
    return by_role[engine.role]


def of_history(case: EngineCase) -> Flags:
    engine = case.engine
    scheduler = {
        "pp_size": engine.pp,
        "tokenizer_worker_num": engine.http_workers,
        "context_length": engine.context,
        "max_total_tokens": engine.kv_tokens,
        "page_size": engine.page_size,
        # SGLang shares both of these out among the DP ranks.
        "chunked_prefill_size": (engine.prefill_chunk or 2048) * case.layout.dp,
        "max_running_requests": (engine.most_running or 32) * case.layout.dp,
        "enable_mixed_chunk": engine.mixed_chunk,
        "disable_overlap_schedule": not engine.overlap_scheduler,
        "speculative_algorithm": "NGRAM" if engine.drafts else None,
        "speculative_num_draft_tokens": engine.drafts,
        "enable_streaming_session": engine.streaming_session,
        "enable_memory_saver": engine.memory_saver != "off",
        "enable_weights_cpu_backup": engine.memory_saver == "backs-up",
        "quantization": (form := format_of(case.model)) and form.flag,
    }
    lora = {} if engine.without_lora else of_lora(case) | _of_loading(case)
    further = _of_the_cache(engine) | _of_the_role(engine) | _of_graphs(case.server)
    return _given(of_model(case) | lora | scheduler | further)


def as_saved(case: ArchitectureCase) -> Flags:
    return {name: json.loads(value) for name, value in case.flags}


def _builds_the_model(name: str) -> bool:
    """The replicas are all alike, so a start-up needs only one."""
    return name != "dp_size" and (launches.is_tested(name) or name in (*launches.OF_EXPERTS, "quantization"))


def of_architecture(case: ArchitectureCase) -> Flags:
    """The case's flags that an engine on a CPU can run, over defaults that keep it small."""
    runs = _builds_the_model if case.kind.allocates_only else launches.RUNNABLE.fullmatch
    groups = launches.flag(case, "attn_dp_size", 1)
    small = {
        "context_length": launches.CONTEXT,
        "max_total_tokens": 16 * launches.CONTEXT,
        "max_running_requests": 16 * groups,
        "chunked_prefill_size": 2048 * groups,
        "max_mamba_cache_size": 32 * groups,
        "disable_radix_cache": True,
        "disable_overlap_schedule": True,
    }
    own = {name: value for name, value in as_saved(case).items() if runs(name)}
    return small | _given(_of_graphs(Server())) | own


def switched_on(server: Server) -> dict[str, str]:
    return {name: "1" for name in server.switches if name.isupper()}


def variables_of(server: Server) -> Variables:
    chunk = str(server.logit_chunk) if server.logit_chunk else None
    return {
        "SGLANG_LOGPROB_CHUNK_SIZE": chunk,
        # Older releases know the chunks of logits by these names.
        "SGLANG_LOGITS_PROCESSER_CHUNK_SIZE": chunk,
        "SGLANG_ENABLE_LOGITS_PROCESSER_CHUNK": "1" if chunk else None,
        "SGLANG_ENABLE_LORA_CSGMV_SPLIT_K": "1" if server.split_k else None,
        **switched_on(server),
    }
