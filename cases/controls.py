"""Controls: for a condition on a case, the smallest edit that makes it false and keeps the case a test."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from ..models.keys import is_saved_module
from ..models.registry import family_of, sites
from ..models.sites import Site
from . import engine_controls, launch_controls
from .adapter_files import key_of
from .facts import OF_ADAPTERS, holds
from .launch_facts import UNPLACED
from .limits import excess
from .sites import targeted_sites
from .types import (
    Adapter,
    ArchitectureCase,
    Batch,
    Case,
    EngineCase,
    Layout,
    Load,
    Request,
    ServingCase,
    Unload,
    Update,
)
from .validity import problem

Edit = Callable[[Any], Case]


def _server(**changes: Any) -> Edit:
    return lambda case: replace(case, server=replace(case.server, **changes))


def _model(**changes: Any) -> Edit:
    return lambda case: replace(case, model=replace(case.model, **changes))


def _batches(case: ServingCase, edit: Callable[[Batch], Batch]) -> ServingCase:
    return replace(case, steps=tuple(edit(step) if isinstance(step, Batch) else step for step in case.steps))


def _with_whole(case: ServingCase, adapter: Adapter, wanted: Callable[[Site], object]) -> Adapter:
    """Adds the missing parts of those sites, if the adapter is on any part of them."""
    touched = [
        site for site in sites(case.model) if any(part.target in adapter.targets for part in site.parts)
    ]
    added = [part.target for site in touched if wanted(site) for part in site.parts]
    return replace(adapter, targets=tuple(dict.fromkeys((*adapter.targets, *added))))


def _completing(*names: str) -> Callable[[ServingCase, Adapter], Adapter]:
    return lambda case, adapter: _with_whole(case, adapter, lambda site: site.name in names)


def _fused(case: ServingCase, adapter: Adapter) -> Adapter:
    whole = _with_whole(case, adapter, lambda site: site.fusable)
    return replace(whole, fused=True, rank_pattern=(), alpha_pattern=())


def _numbered(case: ServingCase, adapter: Adapter) -> Adapter:
    # PEFT lists such experts under target_parameters, and leaves them out of target_modules.
    settings = tuple(entry for entry in adapter.settings if not entry[0].startswith("target_"))
    adapter = replace(adapter, expert_format="numbered", settings=settings)
    return _fused(case, adapter) if family_of(case.model).interleaved else adapter


def _with_usual_embedding_keys(case: ServingCase, adapter: Adapter) -> Adapter:
    table = sites(case.model)[0]
    own = {side: key_of(table, table.parts[0].name, side) for side in "AB"}
    usual = {key: key.replace(family_of(case.model).embedding, "model.embed_tokens") for key in own.values()}
    return replace(adapter, renames=tuple((dict(adapter.renames) | usual).items()))


def _with_every_vocabulary_target(case: ServingCase, adapter: Adapter) -> Adapter:
    added = [site.parts[0].target for site in targeted_sites(case) if site.layer is None]
    return replace(adapter, targets=tuple(dict.fromkeys((*adapter.targets, *added))))


_OF_ADAPTERS: dict[str, Callable[[ServingCase, Adapter], Adapter]] = {
    "alpha-pattern": lambda case, adapter: replace(adapter, alpha_pattern=()),
    "below-max-rank": lambda case, adapter: replace(
        adapter, rank=case.max_rank, alpha=adapter.alpha * case.max_rank / adapter.rank
    ),
    "embedding-under-another-name": _with_usual_embedding_keys,
    "kv-a-without-q-a": _completing("fused_qkv_a_proj_with_mqa"),
    "kv-without-q": _completing("qkv_proj"),
    "other-tensors": lambda case, adapter: replace(adapter, strays=()),
    "peft-experts": _numbered,
    "per-expert-in-a-shared-outer-pool": lambda case, adapter: replace(
        adapter, shared_outer=True, expert_format="packed", experts=()
    ),
    "plain-up-name": lambda case, adapter: replace(adapter, plain_up_name=False),
    "q-a-without-kv-a": _completing("fused_qkv_a_proj_with_mqa"),
    "q-without-v": _completing("qkv_proj"),
    "rank-pattern": lambda case, adapter: replace(adapter, rank_pattern=()),
    "rslora": lambda case, adapter: replace(adapter, rslora=False),
    "sent-as-tensors": lambda case, adapter: replace(adapter, source="bin"),
    "separate-gate-up": _fused,
    "shared-and-numbered": lambda case, adapter: replace(adapter, expert_format="packed", experts=()),
    "skips-a-vocabulary-target": _with_every_vocabulary_target,
    "saved-modules": lambda case, adapter: replace(
        adapter, strays=tuple(stray for stray in adapter.strays if not is_saved_module(stray.key))
    ),
    "unknown-modules": lambda case, adapter: replace(
        adapter, strays=tuple(stray for stray in adapter.strays if is_saved_module(stray.key))
    ),
    "gateless-up": _completing("gate_up_proj", "shared.gate_up_proj", "experts.gate_up_proj"),
}


def _for_each_adapter(fact: str) -> Edit:
    def edit(case: ServingCase) -> Case:
        has, remove = OF_ADAPTERS[fact], _OF_ADAPTERS[fact]
        return replace(case, adapters=tuple(remove(case, a) if has(case, a) else a for a in case.adapters))

    return edit


def _with_every_tensor_placed(case: Case) -> Case:
    for fact in UNPLACED:
        case = _for_each_adapter(fact)(case)
    return case


def _up_to_the_first_unload(case: ServingCase) -> Case:
    """The steps after it may load the name again, or need its slot."""
    return replace(case, steps=tuple(itertools.takewhile(lambda s: not isinstance(s, Unload), case.steps)))


def _with_both_sides_of_the_experts(case: ServingCase) -> Case:
    def completed(adapter: Adapter) -> Adapter:
        scopes = {target.partition(".")[0] for target in adapter.targets}
        banks = [site for site in sites(case.model) if site.experts and site.name.partition(".")[0] in scopes]
        added = [part.target for site in banks for part in site.parts]
        return replace(adapter, targets=tuple(dict.fromkeys((*adapter.targets, *added))))

    server = replace(case.server, listed_targets=())
    return replace(case, adapters=tuple(map(completed, case.adapters)), server=server)


def _with_classic_kernels(case: ServingCase) -> Case:
    # Called on their own, they need a slot for the base model.
    slots = max(case.server.slots, len(case.adapters) + 1) if case.server.bare else case.server.slots
    return _server(virtual_experts=False, slots=slots)(case)


def _with_a_round_max_rank(case: ServingCase) -> Case:
    targets = "omitted" if case.server.targets == "inferred" else case.server.targets
    return _server(max_rank=1 << (case.max_rank - 1).bit_length(), targets=targets)(case)


def _with_all_targets(case: ServingCase) -> Case:
    """SGLang then sizes buffers for kinds of layer that the model lacks, so their widths must divide too."""
    model = replace(case.model, state_size=math.lcm(case.model.state_size, case.layout.tp))
    return _server(targets="all", listed_targets=())(replace(case, model=model))


def _without_updates(case: ServingCase) -> Case:
    steps = tuple(step for step in case.steps if not isinstance(step, Update))
    if isinstance(case, EngineCase) and case.engine.memory_saver == "discards":
        case = replace(case, engine=replace(case.engine, memory_saver="backs-up"))
    # With no step left, some checks have nothing to look at.
    needs_a_batch = not steps and problem(replace(case, steps=()))
    return replace(case, steps=(Batch(),) if needs_a_batch else steps)


def _with_whole_updates(case: ServingCase) -> Case:
    return replace(
        case, steps=tuple(replace(s, chunks=1) if isinstance(s, Update) else s for s in case.steps)
    )


def _without_flawed_loads(case: ServingCase) -> Case:
    return replace(case, steps=tuple(s for s in case.steps if not (isinstance(s, Load) and s.flaw)))


def _without_ep(case: ServingCase) -> Case:
    """Each expert gets as much wider as it is cut further."""
    model, layout = case.model, case.layout
    factor = layout.tp // math.gcd(model.expert_inner // 8 or 1, layout.tp)
    wider = replace(model, expert_inner=model.expert_inner * factor, shared_inner=model.shared_inner * factor)
    return replace(case, model=wider, layout=replace(layout, ep=1))


def _without_dp(case: ServingCase) -> Case:
    """The ranks of one DP group take all requests."""

    def gathered(batch: Batch) -> Batch:
        return replace(
            batch, requests=tuple(replace(r, dp_rank=0) for r in batch.requests), decoding_ranks=()
        )

    tp = case.layout.attention_tp
    return replace(_batches(case, gathered), layout=Layout(tp, tp // math.gcd(tp, case.layout.moe_tp)))


def _without_idle_ranks(case: ServingCase) -> Case:
    def filled(batch: Batch) -> Batch:
        asker, idle = batch.requests[0].adapter, [r for r in range(case.layout.dp) if not batch.on_rank(r)]
        return replace(batch, requests=(*batch.requests, *(Request(asker, 1, rank) for rank in idle)))

    return _batches(case, filled)


CONTROLS: dict[str, Edit] = {
    **{fact: _for_each_adapter(fact) for fact in _OF_ADAPTERS},
    **engine_controls.CONTROLS,
    "!declared-shared-outer": _server(declare_shared_outer=True),
    "!shared-expert": lambda case: _model(shared_inner=case.model.expert_inner * case.layout.ep)(case),
    "attention-bias": _model(attention_bias=False),
    "backend=csgmv": _server(backend="triton"),
    "backend=torch_native": _server(backend="triton"),
    "chunked-logits": _server(logit_chunk=0),
    "chunked-update": _with_whole_updates,
    "dp": _without_dp,
    "ep": _without_ep,
    "failed-load": _without_flawed_loads,
    "far-expert": lambda case: _server(max_rank=max(adapter.rank for adapter in case.adapters))(case),
    "far-slot": _server(slots_before=0),
    "far-token": _server(tokens_before=0),
    "foreign-tokens": lambda case: replace(case, steps=tuple(replace(s, foreign=0) for s in case.steps)),
    "full-pool": lambda case: _server(slots=case.server.slots + 1)(case),
    "fused-shared-expert": _model(fused_shared_expert=False),
    "graph": _server(graph_batch=0, graph_tokens=0),
    "half-of-the-experts-named": _with_both_sides_of_the_experts,
    "idle-rank": _without_idle_ranks,
    "odd-max-rank": _with_a_round_max_rank,
    "other-cards-tiles": _server(tiles_of="cpu"),
    "packed-weights": _model(packing="none"),
    "prefill-graph": _server(graph_tokens=0),
    "routed-scale": _model(routed_scale=1.0),
    "replicated-kv": lambda case: _model(kv_heads=case.layout.attention_tp)(case),
    "reused-buffer": lambda case: replace(case, buffer=0),
    "routes-past-end": lambda case: replace(case, routes_past_end=False),
    "strict-loading": _server(strict_loading=False),
    "ungated-up-proj-listed": _with_all_targets,
    "unload": _up_to_the_first_unload,
    "unplaced-tensors": _with_every_tensor_placed,
    "verify": lambda case: _batches(case, lambda b: replace(b, mode="prefill") if b.mode == "verify" else b),
    "virtual-experts": _with_classic_kernels,
    "weight-update": _without_updates,
    "whole-dense-mlps": _server(whole_dense_mlps=False),
}


def has_a_control(condition: str) -> bool:
    return condition in CONTROLS or condition in launch_controls.CONTROLS


def without(case: Case, condition: str) -> Case | None:
    """The case with the condition made false, or None if no case that can be run comes of that."""
    if not holds(condition, case):
        return case
    edits: Mapping[str, Callable[[Any], Case]] = (
        launch_controls.CONTROLS if isinstance(case, ArchitectureCase) else CONTROLS
    )
    if condition not in edits:
        return None
    controlled = edits[condition](case)
    return None if problem(controlled) or excess(controlled) or holds(condition, controlled) else controlled
