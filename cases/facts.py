"""Named facts about a case. A known finding's condition is a list of them."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import get_args

from ..models.keys import is_saved_module
from ..models.registry import FAMILIES, SIMPLEST_DENSE, SIMPLEST_MOE, family_of, sites
from .checks import kinds
from .launch_facts import ARCHITECTURE, QUANTIZATION, UNPLACED
from .limits import has_a_far_expert
from .quantized import FORMATS, rounds_inputs
from .sites import targeted_sites
from .types import Adapter, Backend, Batch, Case, Dtype, Load, Model, ServingCase, Unload, Update


def _updates(case: ServingCase) -> list[Update]:
    return [step for step in case.steps if isinstance(step, Update)]


def _names_all_modules(case: ServingCase) -> bool:
    """The flag's list, if there is one, takes the place of the adapters' own."""
    if case.server.targets in ("listed", "all"):
        return case.server.targets == "all"
    return any(adapter.target_spelling == "all-linear" for adapter in case.adapters)


def _wraps_experts(case: ServingCase) -> bool:
    """SGLang goes by a module's last name, which the experts share with the dense MLPs. triton_v2 always wraps them."""
    named = any(site.module in ("gate_up_proj", "up_proj", "down_proj") for site in targeted_sites(case))
    return bool(case.model.experts) and (
        named or _names_all_modules(case) or case.server.backend == "triton_v2"
    )


def _wraps_8_bit_layers(case: ServingCase) -> bool:
    named = any(site.layer is not None and not site.experts for site in targeted_sites(case))
    return rounds_inputs(case.model) and (named or _names_all_modules(case))


def _names_half_of_the_experts(case: ServingCase) -> bool:
    named = {site.module for site in targeted_sites(case)}
    is_half = ("down_proj" in named) != bool(named & {"gate_up_proj", "up_proj"})
    return bool(case.model.experts) and is_half and not _names_all_modules(case)


def _lists_an_ungated_up_proj(case: ServingCase) -> bool:
    """Whether a dense or a shared MLP's up_proj is listed by its name, and not through "all"."""
    return case.server.targets != "all" and any(site.module == "up_proj" for site in targeted_sites(case))


def _longest_run(batch: Batch) -> int:
    """The most tokens that neighbouring requests for one adapter have together, if there are two or more."""
    runs = [
        [request.tokens for request in run]
        for _, run in itertools.groupby(batch.requests, lambda r: r.adapter)
    ]
    return max((sum(run) for run in runs if len(run) > 1), default=0)


def _prunes(batch: Batch) -> bool:
    """Whether the LM head sees other rows than the layers before it."""
    lengths = [request.tokens for request in batch.requests]
    return batch.mode == "prefill" and (0 in lengths or (max(lengths) > 1 and not batch.scores_prompt))


OF_CASES: dict[str, Callable[[ServingCase], object]] = {
    "attention-bias": lambda c: c.model.attention_bias,
    "chunked-logits": lambda c: c.server.logit_chunk,
    "adapted-experts": lambda c: any(site.experts for site in targeted_sites(c)),
    "ungated-up-proj-listed": _lists_an_ungated_up_proj,
    "tp": lambda c: c.layout.tp > 1,
    "ep": lambda c: c.layout.ep > 1,
    "dp": lambda c: c.layout.dp > 1,
    "moe-tp": lambda c: c.model.experts and c.layout.moe_tp > 1,
    "replicated-kv": lambda c: (
        c.model.kv_heads < c.layout.attention_tp and not family_of(c.model).latent_attention
    ),
    "experts": lambda c: c.model.experts,
    "wrapped-experts": _wraps_experts,
    "half-of-the-experts-named": _names_half_of_the_experts,
    "long-run-of-one-adapter": lambda c: any(_longest_run(batch) > 256 for batch in c.batches),
    "gated-experts": lambda c: c.model.experts and family_of(c.model).gated,
    "whole-dense-mlps": lambda c: c.server.whole_dense_mlps and c.layout.tp > 1,
    "shared-expert": lambda c: c.model.shared_inner,
    "fused-shared-expert": lambda c: c.model.fused_shared_expert,
    "routed-scale": lambda c: c.model.routed_scale != 1,
    "packed-weights": lambda c: c.model.packing != "none",
    "fp8": lambda c: "fp8" in c.model.packing,
    "wrapped-8-bit-layers": _wraps_8_bit_layers,
    "marlin": lambda c: c.model.packing == "marlin",
    "virtual-experts": lambda c: c.server.virtual_experts,
    "odd-max-rank": lambda c: c.max_rank.bit_count() > 1 and c.max_rank > 8,
    "declared-shared-outer": lambda c: c.server.declare_shared_outer,
    "strict-loading": lambda c: c.server.strict_loading,
    "absorbed-prefill": lambda c: c.server.absorb_prefill,
    "other-cards-tiles": lambda c: c.server.tiles_of != "cpu",
    "far-slot": lambda c: c.server.slots_before,
    "far-token": lambda c: c.server.tokens_before,
    "far-expert": has_a_far_expert,
    "graph": lambda c: c.server.graph_batch or c.server.graph_tokens,
    "prefill-graph": lambda c: c.server.graph_tokens,
    "verify": lambda c: any(batch.mode == "verify" for batch in c.batches),
    "full-pool": lambda c: any(
        len({request.adapter for request in batch.requests} - {None}) == c.server.slots for batch in c.batches
    ),
    "idle-rank": lambda c: any(not batch.on_rank(rank) for batch in c.batches for rank in range(c.layout.dp)),
    "remote-routes": lambda c: any(batch.remote_routes for batch in c.batches),
    "pruned-logits": lambda c: any(_prunes(batch) for batch in c.batches),
    "empty-request": lambda c: any(not request.tokens for batch in c.batches for request in batch.requests),
    "unload": lambda c: any(isinstance(step, Unload) for step in c.steps),
    "failed-load": lambda c: any(isinstance(step, Load) and step.flaw for step in c.steps),
    "weight-update": _updates,
    "chunked-update": lambda c: any(step.chunks > 1 for step in _updates(c)),
}


def _has_only(adapter: Adapter, present: tuple[str, ...], absent: str) -> bool:
    return any(name in adapter.targets for name in present) and absent not in adapter.targets


def _is_one_sided(case: ServingCase, adapter: Adapter) -> bool:
    first = ("experts.gate_proj", "experts.up_proj")
    return ("experts.down_proj" in adapter.targets) != any(name in adapter.targets for name in first)


def _is_up_without_gate(
    case: ServingCase, adapter: Adapter, scopes: tuple[str, ...] = ("", "shared.")
) -> bool:
    alone = any(_has_only(adapter, (f"{scope}up_proj",), f"{scope}gate_proj") for scope in scopes)
    return alone and family_of(case.model).gated


def _has_an_embedding_under_another_name(case: ServingCase, adapter: Adapter) -> bool:
    name = family_of(case.model).embedding.rpartition(".")[2]
    renamed = any(f".{name}." in old and "embed_tokens" in new for old, new in adapter.renames)
    return name != "embed_tokens" and name in adapter.targets and not renamed


def _is_per_expert_in_a_shared_outer_pool(case: ServingCase, adapter: Adapter) -> bool:
    banks = (site for site in sites(case.model) if site.experts)
    on_a_bank = any(part.target in adapter.targets for site in banks for part in site.parts)
    return on_a_bank and case.pool_is_shared_outer and not adapter.shared_outer


def _has_separate_gate_and_up(case: ServingCase, adapter: Adapter) -> bool:
    """Whether gate and up are apart on experts whose rows alternate. Elsewhere that is the ordinary form."""
    adapted = {"experts.gate_proj", "experts.up_proj"} & set(adapter.targets)
    return (
        bool(adapted)
        and family_of(case.model).interleaved
        and not (adapter.fused or adapter.expert_format == "peft")
    )


OF_ADAPTERS: dict[str, Callable[[ServingCase, Adapter], object]] = {
    "below-max-rank": lambda c, a: a.rank < c.max_rank,
    "rslora": lambda c, a: a.rslora and a.rank > 1,
    "alpha-pattern": lambda c, a: any(entry.value != a.alpha for entry in a.alpha_pattern),
    "rank-pattern": lambda c, a: any(entry.value != a.rank for entry in a.rank_pattern),
    "other-tensors": lambda c, a: a.strays,
    "unknown-modules": lambda c, a: not all(is_saved_module(stray.key) for stray in a.strays),
    "saved-modules": lambda c, a: any(is_saved_module(stray.key) for stray in a.strays),
    "one-a": lambda c, a: a.fused,
    "separate-gate-up": _has_separate_gate_and_up,
    "q-without-v": lambda c, a: _has_only(a, ("q_proj",), "v_proj"),
    "kv-without-q": lambda c, a: _has_only(a, ("k_proj", "v_proj"), "q_proj"),
    "kv-a-without-q-a": lambda c, a: _has_only(a, ("kv_a_proj_with_mqa",), "q_a_proj"),
    "q-a-without-kv-a": lambda c, a: _has_only(a, ("q_a_proj",), "kv_a_proj_with_mqa"),
    "up-without-gate": _is_up_without_gate,
    "experts-up-without-gate": lambda c, a: _is_up_without_gate(c, a, ("experts.",)),
    "gateless-up": lambda c, a: _is_up_without_gate(c, a, ("", "shared.", "experts.")),
    "unplaced-tensors": lambda c, a: any(OF_ADAPTERS[fact](c, a) for fact in UNPLACED),
    "embedding-under-another-name": _has_an_embedding_under_another_name,
    "one-sided-experts": _is_one_sided,
    "skips-a-vocabulary-target": lambda c, a: any(
        site.layer is None and site.parts[0].target not in a.targets for site in targeted_sites(c)
    ),
    "experts-down-only": lambda c, a: "experts.down_proj" in a.targets and _is_one_sided(c, a),
    "some-experts": lambda c, a: a.experts,
    "some-layers": lambda c, a: a.layers,
    "peft-experts": lambda c, a: a.expert_format == "peft",
    "plain-up-name": lambda c, a: a.plain_up_name,
    "shared-outer": lambda c, a: a.shared_outer,
    "shared-and-numbered": lambda c, a: (
        a.shared_outer and a.expert_format == "numbered" and not a.outer_as_expert_0
    ),
    "reordered-keys": lambda c, a: a.key_order and a.source != "safetensors",
    "undeclared-shared-outer": lambda c, a: a.shared_outer and not c.pool_is_shared_outer,
    "per-expert-in-a-shared-outer-pool": _is_per_expert_in_a_shared_outer_pool,
    "loaded-late": lambda c, a: not a.at_startup,
    "sent-as-tensors": lambda c, a: a.source in ("tensors", "bucket"),
    "renamed-keys": lambda c, a: a.renames,
    "base-copies": lambda c, a: a.base_copies,
}


def possible_serving_facts() -> set[str]:
    models = [Model(name, family.layer_kinds, experts=1, shared_inner=1) for name, family in FAMILIES.items()]
    values: dict[str, Iterable[str]] = {
        "family": FAMILIES,
        "target": [part.target for model in models for site in sites(model) for part in site.parts],
        "backend": get_args(Backend),
        "dtype": get_args(Dtype),
        "packing": FORMATS,
    }
    settings = (f"{name}={value}" for name, allowed in values.items() for value in allowed)
    return {*OF_CASES, *OF_ADAPTERS, *settings}


def serving_facts(case: ServingCase, adapter: int | None) -> set[str]:
    adapters = [one for index, one in enumerate(case.adapters) if adapter in (None, index)]
    return (
        {name for name, has in OF_CASES.items() if has(case)}
        | {name for name, has in OF_ADAPTERS.items() if any(has(case, one) for one in adapters)}
        | {f"family={case.model.family}", f"backend={case.server.backend}", f"dtype={case.server.dtype}"}
        | ({f"packing={case.model.packing}"} if case.model.packing != "none" else set())
        | {f"target={target}" for one in case.adapters for target in one.targets}
    )


@functools.cache
def all_facts() -> frozenset[str]:
    return frozenset(
        fact for name, kind in kinds().items() for fact in (f"check={name}", *kind.possible_facts())
    )


def is_fact(text: str) -> bool:
    return text in all_facts() or text.startswith((ARCHITECTURE, QUANTIZATION))


@functools.lru_cache(maxsize=256)
def facts(case: Case, adapter: int | None = None) -> frozenset[str]:
    """Given an adapter, facts about adapters are about that one alone. -1 is the base model."""
    return frozenset({f"check={case.check}", *kinds()[case.check].facts(case, adapter)})


def holds(condition: str, case: Case, adapter: int | None = None) -> bool:
    """A condition is a fact, which "!" negates."""
    return (condition.removeprefix("!") in facts(case, adapter)) != condition.startswith("!")


def traits(case: Case, adapter: int | None) -> frozenset[str]:
    """The facts that set a case apart from the simplest. Those of a reduced case are what its fault needs."""
    plain = {"backend=triton", "dtype=float16", f"family={SIMPLEST_DENSE}", f"family={SIMPLEST_MOE}"}
    return frozenset(fact for fact in facts(case, adapter) - plain if not fact.startswith("target="))
