"""A case as a user of `sglang.Engine` would have it: a config, flags, adapters' files and calls."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from msgspec.structs import replace

from ...cases import adapter_files, events, launch_facts, launches, through_engine
from ...cases.types import (
    ArchitectureCase,
    Dtype,
    Engine,
    EngineCase,
    Event,
    Generate,
    Model,
    Prompt,
    SavedAdapter,
    SavedTensor,
    ServingCase,
    Stray,
    TimedLoad,
)
from ...models.derived import anatomy, configs, shrinking
from ...models.derived.adapters import Carried
from ...models.derived.twins import Derived
from ...models.family import DENSE, Config
from ...models.keys import keys_of, with_copies
from ...models.registry import family_of, hf_config

# The smallest that the usual attention and rotation kernels take.
HEAD_SIZE = 64
_TOKENS = 8


@dataclass(frozen=True)
class Scenario:
    config: Config
    # Arguments of sglang.Engine, in the pinned release's spelling.
    flags: dict[str, Any]
    adapters: tuple[SavedAdapter, ...]
    calls: tuple[Event, ...]
    # Variables of the environment.
    variables: Mapping[str, object]
    compares_values: bool = True


def _wide(size: int, unit: int) -> int:
    return unit * math.ceil(size / 16) if size < unit else size


def _at_real_widths(model: Model, ranks: int) -> Model:
    is_latent = "kv_lora_rank" in hf_config(model, "float16")
    head = 2 * HEAD_SIZE if is_latent else max(model.head_size, HEAD_SIZE)
    # A server needs a layer of attention, for its KV cache.
    has_attention = any(layer.mixer == "attention" for layer in model.layers)
    attention = next(kind for kind in (*family_of(model).layer_kinds, DENSE) if kind.mixer == "attention")
    expert_inner = math.lcm(_wide(model.expert_inner, 96), 32 * ranks)
    return replace(
        model,
        layers=model.layers if has_attention else (*model.layers, attention),
        hidden=math.lcm(_wide(model.hidden, 128), 64, model.heads),
        head_size=head,
        inner=math.lcm(_wide(model.inner, 192), 32 * ranks),
        expert_inner=expert_inner,
        shared_inner=expert_inner * math.ceil(model.shared_inner / model.expert_inner),
        # A router scores a group of experts by its best two, and its weights tell only if it picks two.
        experts=max(model.experts, 2) if model.experts else 0,
        top_k=max(model.top_k, 2) if model.experts else 0,
        vocab=max(model.vocab, 256),
        q_latent=128,
        kv_latent=512,
        rope_size=64,
        fused_shared_expert=False,
    )


def _server_flags(case: ServingCase) -> dict[str, Any]:
    server, layout = case.server, case.layout
    listed = server.listed_targets or sorted(
        {name for adapter in case.adapters for name in adapter_files.module_names(case.model, adapter)}
    )
    is_late = not case.adapters or not all(adapter.at_startup for adapter in case.adapters)
    is_plain = not (
        is_late or server.listed_targets or any(a.target_spelling != "names" for a in case.adapters)
    )
    largest = max((adapter.rank for adapter in case.adapters), default=0)
    return {
        "dtype": server.dtype,
        "tp_size": layout.tp > 1 and layout.tp,
        "ep_size": layout.ep > 1 and layout.ep,
        "attn_dp_size": layout.dp > 1 and layout.dp,
        "moe_dense_tp_size": server.whole_dense_mlps and 1,
        "enable_lora": True,
        "lora_backend": server.backend,
        "max_lora_rank": server.targets != "inferred"
        and (is_late or server.max_rank != largest)
        and server.max_rank,
        "lora_target_modules": {"all": ["all"], "listed": not is_plain and list(listed)}.get(server.targets),
        "max_device_loras": server.all_slots
        if server.slots <= len(case.adapters) or server.slots_before
        else None,
        "max_lora_chunk_size": server.chunk != 16 and server.chunk,
        "device_lora_eviction_policy": server.eviction != "lru" and server.eviction,
        "lora_use_virtual_experts": server.virtual_experts,
        "experts_shared_outer_loras": server.declare_shared_outer,
        "lora_strict_loading": server.strict_loading,
        "moe_runner_backend": case.model.experts
        and ("lora_triton" if server.backend == "triton_v2" else "triton"),
        "disable_shared_experts_fusion": bool(case.model.shared_inner),
        # No layer of the case's model has a sliding window, although its family's do.
        "disable_hybrid_swa_memory": "layer_types" in hf_config(case.model, server.dtype),
        "disable_cuda_graph": not (server.graph_batch or server.graph_tokens),
        "cuda_graph_bs_decode": server.graph_batch and [server.graph_batch],
    }


def _engine_flags(engine: Engine) -> dict[str, Any]:
    usual = Engine()
    return {
        "pp_size": engine.pp > 1 and engine.pp,
        "max_host_loras": engine.host_slots,
        "enable_lora_overlap_loading": engine.overlap_loading,
        "lora_drain_wait_threshold": engine.drainer and 1e-9,
        "chunked_prefill_size": engine.prefill_chunk,
        "enable_mixed_chunk": engine.mixed_chunk,
        "max_total_tokens": engine.kv_tokens < usual.kv_tokens and engine.kv_tokens,
        "page_size": engine.page_size > 1 and engine.page_size,
        "max_running_requests": engine.most_running,
        "disable_radix_cache": engine.prefix_cache == "none",
        "enable_hierarchical_cache": engine.prefix_cache in ("host", "file"),
        "hicache_storage_backend": engine.prefix_cache == "file" and "file",
        "speculative_algorithm": engine.drafts and "NGRAM",
        "speculative_num_draft_tokens": engine.drafts,
    }


def _as_files(case: ServingCase, index: int) -> SavedAdapter:
    adapter, tensors = case.adapters[index], adapter_files.adapter_tensors(case, index)
    config = {
        name: value for name, value in adapter_files.adapter_config(case.model, adapter).items() if value
    }
    is_sent = adapter.source in ("tensors", "bucket")
    return SavedAdapter(
        json.dumps({"target_modules": []} | config),
        tuple(with_copies(SavedTensor(key, values.shape) for key, values in tensors.items())),
        "at-start-up" if adapter.at_startup else "as-tensors" if is_sent else "late",
        adapter.pinned,
        is_pickled=adapter.source == "bin",
    )


def _widened_stray(stray: Stray, narrow: Model, wide: Model) -> Stray:
    return replace(stray, shape=tuple(wide.hidden if size == narrow.hidden else size for size in stray.shape))


def _calls_of(case: ServingCase, closing: int) -> tuple[Event, ...]:
    if isinstance(case, EngineCase):
        return events.whole_history(case)[: len(case.steps) + closing]
    calls = tuple(call for step in case.steps for call in through_engine.calls_for(step))
    early: list[int | None] = [index for index, adapter in enumerate(case.adapters) if adapter.at_startup]
    # Sizing and slicing have no batch.
    return (
        calls if case.batches else (*calls, *(Generate((Prompt(one, _TOKENS),)) for one in early or [None]))
    )


def of_serving(case: ServingCase, closing: int) -> Scenario:
    """`closing` says how many of the calls that close a history are made."""
    model = _at_real_widths(case.model, case.layout.tp)
    adapters = tuple(
        replace(one, strays=tuple(_widened_stray(stray, case.model, model) for stray in one.strays))
        for one in case.adapters
    )
    wide = replace(case, model=model, adapters=adapters)
    engine = case.engine if isinstance(case, EngineCase) else through_engine.engine_for(case)
    flags = _server_flags(wide) | _engine_flags(engine)
    calls = _calls_of(wide, closing)
    if any(p.tokens >= engine.context for call in calls if isinstance(call, Generate) for p in call.prompts):
        flags["context_length"] = engine.context
    variables = {
        "SGLANG_LOGPROB_CHUNK_SIZE": case.server.logit_chunk,
        "SGLANG_ENABLE_LORA_CSGMV_SPLIT_K": int(case.server.split_k),
    }
    return Scenario(
        hf_config(model, case.server.dtype),
        {name: value for name, value in flags.items() if value},
        tuple(_as_files(wide, index) for index in range(len(adapters))),
        calls,
        {name: value for name, value in variables.items() if value},
    )


def of_architecture(case: ArchitectureCase) -> Scenario:
    model = Derived(launches.parsed(case.config))
    narrow = (
        shrinking.narrowed(model.config, launches.ranks(case)) if case.kind.allocates_only else model.config
    )
    wide = anatomy.of(configs.for_twin(shrinking.widened(narrow, HEAD_SIZE)))

    def on_the_wide_model(adapter: SavedAdapter) -> SavedAdapter:
        shapes = {key: tensor.shape for tensor in adapter.tensors for key in keys_of(tensor)}
        carried = Carried(model, launches.parsed(adapter.config), shapes)
        moved = carried.on(wide, carried.views[0])
        if other := adapter.other_file:
            beside = carried.beside(
                wide, {key: tensor.shape for tensor in other.tensors for key in keys_of(tensor)}
            )
            adapter = replace(adapter, other_file=replace(other, tensors=beside))
        return replace(adapter, config=moved.config, tensors=moved.tensors)

    late = [TimedLoad(index) for index, one in enumerate(case.adapters) if one.loaded != "at-start-up"]
    prompts = tuple(Prompt(asker, _TOKENS, text) for text, asker in enumerate(launches.askers(case)))
    flags = {name: json.loads(value) for name, value in case.flags if launches.is_tested(name)}
    if flags.get("dtype", "auto") not in get_args(Dtype):
        # SGLang serves a float32 checkpoint in float16.
        saved_as = {launches.text_config(case).get(name) for name in ("dtype", "torch_dtype")}
        flags["dtype"] = {"half": "float16", "float": "float32"}.get(
            flags.get("dtype", ""), "bfloat16" if "bfloat16" in saved_as else "float16"
        )
    if not launch_facts.OF_CASES["experts"](case):
        flags.pop("moe_runner_backend", None)
    elif launches.is_quantized(case):
        # The script's weights are plain. SGLang would fuse their shared expert, which has faults of its own.
        flags["disable_shared_experts_fusion"] = True
    flags |= {"disable_cuda_graph": True} | (
        {"enable_multimodal": False} if "vision_config" in wide.config else {}
    )
    adapters = tuple(map(on_the_wide_model, case.adapters))
    return Scenario(
        wide.config, flags, adapters, (*late, Generate(prompts, new_tokens=4)), dict(case.variables)
    )


def without_lora(scenario: Scenario) -> Scenario:
    """Every request asks for the base model. Prompts that could not share a cached prefix still cannot."""
    texts = defaultdict[object, int](itertools.count().__next__)

    def plain(prompt: Prompt) -> Prompt:
        return Prompt(None, prompt.tokens, texts[prompt.text, prompt.adapter, prompt.cache_key])

    calls = tuple(
        replace(call, prompts=tuple(map(plain, call.prompts)))
        for call in scenario.calls
        if isinstance(call, Generate)
    )
    flags = {name: value for name, value in scenario.flags.items() if "lora" not in f"{name}{value}"}
    return Scenario(
        scenario.config, flags, (), calls or (Generate((Prompt(None, _TOKENS),)),), scenario.variables
    )
