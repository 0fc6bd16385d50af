"""A case's deployment, at widths that suit real kernels and with plain weights."""

import dataclasses
import json
import math
from typing import get_args

from msgspec.structs import replace

from ...cases import deployment, events, launch_facts, launches, server_flags, through_engine
from ...cases.deployment import Deployment
from ...cases.server_flags import Flags
from ...cases.types import (
    ArchitectureCase,
    Dtype,
    EngineCase,
    Event,
    Generate,
    Load,
    Model,
    Prompt,
    SavedAdapter,
    ServingCase,
    Stray,
)
from ...models.derived import anatomy, configs, shrinking
from ...models.derived.adapters import Carried
from ...models.derived.twins import Derived
from ...models.family import DENSE
from ...models.keys import keys_of
from ...models.registry import family_of, hf_config

# The smallest that the usual attention and rotation kernels take.
HEAD_SIZE = 64
_TOKENS = 8
# A case for the layers has no scheduler, so these are no flags of its own.
_OF_A_SCHEDULER = (
    "context_length",
    "max_total_tokens",
    "page_size",
    "chunked_prefill_size",
    "max_running_requests",
)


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
        packing="none",
    )


def _widened_stray(stray: Stray, narrow: Model, wide: Model) -> Stray:
    return replace(stray, shape=tuple(wide.hidden if size == narrow.hidden else size for size in stray.shape))


def _wide_history(case: ServingCase) -> EngineCase:
    model = _at_real_widths(case.model, case.layout.tp)
    adapters = tuple(
        replace(one, strays=tuple(_widened_stray(stray, case.model, model) for stray in one.strays))
        for one in case.adapters
    )
    wide = replace(case, model=model, adapters=adapters)
    if isinstance(wide, EngineCase):
        return wide
    history = through_engine.as_history(wide)
    if case.batches:
        return history
    # Sizing and slicing have no batch.
    early: list[int | None] = [index for index, adapter in enumerate(adapters) if adapter.at_startup]
    return replace(
        history, steps=(*history.steps, *(Generate((Prompt(one, _TOKENS),)) for one in early or [None]))
    )


def of_serving(case: ServingCase, closing: int, without_lora: bool) -> Deployment:
    """`closing` says how many of the calls that close an engine's history are made."""
    history = _wide_history(case)
    deployed = deployment.of(events.without_lora(history) if without_lora else history)
    flags = dict(deployed.flags)
    if not isinstance(case, EngineCase):
        flags, closing = {name: flags[name] for name in flags if name not in _OF_A_SCHEDULER}, 0
        if case.server.graph_batch:
            # With this graph alone, a smaller batch is padded as the case's is.
            flags["cuda_graph_bs_decode"] = [case.server.graph_batch]
    if "layer_types" in deployed.config:
        # No layer of the case's model has a sliding window, although its family's do.
        flags["disable_hybrid_swa_memory"] = True
    calls = deployed.calls if without_lora else deployed.calls[: len(history.steps) + closing]
    return dataclasses.replace(deployed, flags=flags, calls=calls)


def _wide_twin(case: ArchitectureCase) -> ArchitectureCase:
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

    adapters = tuple(map(on_the_wide_model, case.adapters))
    return replace(case, check="architecture", config=json.dumps(wide.config), adapters=adapters)


def _dtype(case: ArchitectureCase) -> str:
    if (given := launches.flag(case, "dtype")) in get_args(Dtype):
        return str(given)
    # SGLang serves a float32 checkpoint in float16.
    saved_as = {launches.text_config(case).get(name) for name in ("dtype", "torch_dtype")}
    return {"half": "float16", "float": "float32"}.get(
        given, "bfloat16" if "bfloat16" in saved_as else "float16"
    )


def of_architecture(case: ArchitectureCase, without_lora: bool) -> Deployment:
    case = launches.without_lora(case) if without_lora else case
    deployed = deployment.of(_wide_twin(case))
    tested = {name: value for name, value in server_flags.as_saved(case).items() if launches.is_tested(name)}
    flags: Flags = deployed.flags | tested | {"dtype": _dtype(case)}
    if launches.is_quantized(case) and launch_facts.OF_CASES["experts"](case):
        # The script's weights are plain. SGLang would fuse their shared expert, which has faults of its own.
        flags["disable_shared_experts_fusion"] = True
    if "vision_config" in deployed.config:
        flags["enable_multimodal"] = False
    # One batch, since a script cannot judge requests that overlap.
    prompts = tuple(Prompt(asker, _TOKENS, text) for text, asker in enumerate(launches.askers(case)))
    loads: list[Event] = [call for call in deployed.calls if isinstance(call, Load)]
    calls = (*launches.update_calls(case), *loads, Generate(prompts, new_tokens=4))
    return dataclasses.replace(deployed, flags=flags, calls=calls)
