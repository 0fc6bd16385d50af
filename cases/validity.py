"""Says why a case is one that no release could be expected to run. A failure counts only on a valid case."""

import json
from collections.abc import Callable

from ..models.family import Rules
from ..models.published import MOST_LAYERS
from ..models.registry import FAMILIES, family_of, sites
from ..models.sites import padded_vocab
from .checks import kinds
from .sites import adapts, targeted_sites
from .types import Adapter, Batch, Case, Layout, Model, ServingCase, Update
from .weights import rank_of, scale_of, shares_one_a

MOST_LIVE_RANKS = 16
MOST_ELEMENTS = 1 << 28
# What only some kinds of check can run, and whether a case has it.
SPECIAL_OPTIONS: dict[str, Callable[[ServingCase], object]] = {
    "slots_before": lambda case: case.server.slots_before,
    "tokens_before": lambda case: case.server.tokens_before,
    "bare": lambda case: case.server.bare,
    "whole_dense_mlps": lambda case: case.server.whole_dense_mlps,
    "fused_shared_expert": lambda case: case.model.fused_shared_expert,
    "routed_scale": lambda case: case.model.routed_scale != 1,
    "packing": lambda case: case.model.packing != "none",
    "remote_routes": lambda case: any(batch.remote_routes for batch in case.batches),
    "a weight update": lambda case: any(isinstance(step, Update) for step in case.steps),
    "a family with no forward pass": lambda case: family_of(case.model).pool_only,
}


def _model_rules(model: Model) -> Rules:
    yield model.family in FAMILIES, f"the family must be one of {', '.join(FAMILIES)}"
    family = family_of(model)
    yield 0 < len(model.layers) <= MOST_LAYERS, f"a model has 1 to {MOST_LAYERS} layers"
    yield set(model.layers) <= set(family.layer_kinds), f"{model.family} has no layer of that kind"
    kinds = [layer.ffn for layer in model.layers]
    yield ("moe" in kinds) == bool(model.experts), "a model has experts if and only if it has a MoE layer"
    yield (
        bool(model.top_k) == bool(model.experts) and model.top_k <= model.experts,
        "top_k must be 1 to experts",
    )
    yield (
        model.experts or not (model.fused_shared_expert or model.packing in ("wna16", "marlin", "gptq")),
        "that option needs experts",
    )
    yield (
        not model.shared_inner or (model.experts and family.shared_expert),
        "this model has no shared expert",
    )
    yield not model.output_gate or family.output_gate, f"{model.family} does not gate its attention output"
    yield not model.attention_bias or family.attention_bias, f"{model.family} has no attention biases here"
    yield model.heads % model.kv_heads == 0, "KV heads must divide query heads"
    yield model.state_heads % model.state_key_heads == 0, "state key heads must divide state heads"

    if family.heads_divide_hidden:
        yield model.hidden % model.heads == 0, f"{model.family}'s query heads must divide its hidden size"
    if family.needs_shared_expert:
        yield model.shared_inner or not model.experts, f"{model.family}'s MoE layers have a shared expert"
        yield (
            model.shared_inner % model.expert_inner == 0,
            f"{model.family}'s shared experts are as wide as the others",
        )
    yield from family.rules(model)


def _layout_rules(model: Model, layout: Layout) -> Rules:
    tp, family = layout.tp, family_of(model)
    yield tp <= 64, "tp is at most 64"
    yield (
        tp % layout.ep == 0 and tp % layout.dp == 0,
        f"ep {layout.ep} and dp {layout.dp} must divide tp {tp}",
    )
    yield all(rank < tp for rank in layout.sampled_ranks), "sampled ranks must be below tp"
    yield layout.dp == 1 or family.dp_attention, f"{model.family} has no DP attention"
    yield layout.ep == 1 or model.experts, "expert parallelism needs a model with experts"
    yield model.experts % layout.ep == 0, f"{model.experts} experts do not divide among ep {layout.ep}"
    mixers, ranks = {layer.mixer for layer in model.layers}, layout.attention_tp
    yield model.heads % ranks == 0, f"{model.heads} query heads do not divide among {ranks} attention ranks"
    if not family.latent_attention:
        fits = model.kv_heads % ranks == 0 or ranks % model.kv_heads == 0
        yield fits, f"{model.kv_heads} KV heads can be neither split nor replicated over {ranks} ranks"
    if mixers & {"linear", "mamba"}:
        yield (
            model.state_key_heads % ranks == 0,
            f"{model.state_key_heads} state groups do not divide among {ranks} ranks",
        )
    yield model.inner % tp == 0, f"the MLP's width {model.inner} does not divide among tp {tp}"
    if model.experts:
        yield model.experts >= tp, f"there are fewer experts ({model.experts}) than ranks ({tp})"
        yield (
            model.expert_inner % layout.moe_tp == 0,
            f"the experts' width does not divide among {layout.moe_tp} ranks",
        )
        each = model.expert_inner if family.shared_expert_bank and model.shared_inner else model.shared_inner
        yield each % tp == 0, f"the shared expert's width does not divide among tp {tp}"
    padded = padded_vocab(model)
    yield padded % tp == 0, f"the padded vocabulary of {padded} does not divide among tp {tp}"
    yield padded - model.vocab < padded // tp, "a rank would hold nothing but vocabulary padding"


def model_problem(model: Model) -> str | None:
    return _first_broken(_model_rules(model))


def layout_problem(model: Model, layout: Layout) -> str | None:
    return model_problem(model) or _first_broken(_layout_rules(model, layout))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _adapter_rules(case: ServingCase, adapter: Adapter) -> Rules:
    model = case.model
    adapted = [(site, part) for site in sites(model) for part in site.parts if adapts(adapter, site, part)]
    yield adapted, "an adapter needs a target"
    yield (
        {part.target for _, part in adapted} == set(adapter.targets),
        "an adapter targets something that is not there",
    )
    yield (
        all(layer < len(model.layers) for layer in adapter.layers),
        "an adapter names a layer that is not there",
    )
    yield (
        adapter.rank <= case.server.max_rank,
        f"rank {adapter.rank} is above the server's maximum of {case.server.max_rank}",
    )
    yield all(entry.value <= 1024 for entry in adapter.rank_pattern), "a rank is at most 1,024"
    for site in {site for site, _ in adapted}:
        if shares_one_a(adapter, site) or site.comes_whole:
            yield (
                all(part.target in adapter.targets for part in site.parts),
                f"{site.name} is adapted as a whole",
            )
            alike = {(rank_of(adapter, part), scale_of(adapter, part)) for part in site.parts}
            yield len(alike) == 1, f"the parts of {site.name} have one rank and one scale"
    patterns = (*adapter.rank_pattern, *adapter.alpha_pattern)
    yield (
        all(entry.target in adapter.targets for entry in patterns),
        "a pattern names something that is not adapted",
    )
    yield all(entry.value % 1 == 0 for entry in adapter.rank_pattern), "a rank is a whole number"
    yield all(_is_json(value) for _, value in adapter.settings), "a setting's value is not JSON"
    on_experts = any(site.experts for site, _ in adapted)
    plain = adapter.expert_format == "numbered"
    yield on_experts or (plain and not adapter.shared_outer and not adapter.experts), "no expert is adapted"
    yield not adapter.experts or (plain and max(adapter.experts) < model.experts), "bad list of experts"
    yield (
        plain or adapter.shared_outer or model.experts > 1,
        "one packed expert cannot be told from a shared one",
    )
    yield not (adapter.shared_outer and adapter.expert_format == "peft"), "PEFT has no shared-outer form"
    yield (
        not adapter.outer_as_expert_0
        or (adapter.shared_outer and plain and case.server.declare_shared_outer),
        "outer_as_expert_0 is for a numbered adapter that is declared shared-outer",
    )
    yield (
        not adapter.flat_shared
        or (adapter.shared_outer and not plain and family_of(model).shared_expert_bank),
        "flat_shared is for a packed, shared-outer adapter of a model with a bank of shared experts",
    )
    yield (not adapter.plain_up_name or not family_of(model).gated, "plain_up_name is for non-gated experts")
    yield (
        all(old.count("{}") == new.count("{}") for old, new in adapter.renames),
        "a rename loses an expert's number",
    )
    yield (
        adapter.source in ("safetensors", "bin") or not adapter.at_startup,
        "tensors cannot be sent at start-up",
    )
    yield adapter.source in ("safetensors", "bin") or case.live, "tensors are sent to live ranks"


def _batch_rules(case: ServingCase, batch: Batch) -> Rules:
    model, dp = case.model, case.layout.dp
    yield batch.tokens, "a batch needs a token"
    yield batch.tokens <= 1 << 16, "a batch has at most 65,536 tokens"
    yield (
        all(request.dp_rank < dp for request in batch.requests),
        "a request is on a DP rank that is not there",
    )
    yield (
        not batch.decoding_ranks or (dp > 1 and batch.mode == "prefill"),
        "only a DP prefill has decoding ranks",
    )
    yield (
        all(request.tokens == 1 for request in batch.requests if batch.mode_on(request.dp_rank) == "decode"),
        "a decode has one token a request",
    )
    yield (all(request.tokens for request in batch.requests) or dp == 1, "empty requests need one DP rank")
    if batch.mode == "verify":
        widths = {
            request.tokens for other in case.batches if other.mode == "verify" for request in other.requests
        }
        yield len(widths) == 1 and dp == 1, "a server verifies one number of draft tokens, on one DP rank"
        mixed = any(other.mode == "decode" for other in case.batches)
        yield not (mixed and case.server.graph_batch), "a speculating server has no decode graph"
    busy = batch.busy_experts
    yield (
        not busy or (model.top_k <= len(set(busy)) == len(busy) and max(busy) < model.experts),
        "bad busy experts",
    )


def _bare_rules(case: ServingCase) -> Rules:
    server, adapters = case.server, case.adapters
    yield len(case.model.layers) == 1, "bare hooks are those of one MoE layer"
    yield not family_of(case.model).interleaved, "bare buffers do not interleave gate and up"
    yield case.steps == case.batches and not server.slots_before, "bare hooks have no manager to load with"
    yield not (server.graph_batch or server.graph_tokens), "bare hooks have no graphs"
    yield (
        server.slots >= len(adapters) + (not server.virtual_experts),
        "bare hooks need a slot for every adapter, and the classic ones for the base model too",
    )
    yield (
        len({adapter.shared_outer for adapter in adapters}) == 1
        and not any(a.rank_pattern for a in adapters),
        "bare buffers take adapters of one form, with one rank each",
    )


def no_forward_pass(model: Model) -> str:
    return f"the suite cannot run {model.family}'s whole forward pass"


def serving_rules(case: ServingCase) -> Rules:
    """The rules of every serving case. Its kind of check adds more."""
    model, layout, server, kind = case.model, case.layout, case.server, case.kind
    yield from _model_rules(model)
    family = family_of(model)
    yield from _layout_rules(model, layout)
    for option, is_used in SPECIAL_OPTIONS.items():
        yield option in kind.options or not is_used(case), f"the {kind.name} check does not take {option}"
    yield (
        0 < len(case.adapters) <= 64 and len(case.steps) <= 1024,
        "a case has 1 to 64 adapters and up to 1,024 steps",
    )
    for adapter in case.adapters:
        yield from _adapter_rules(case, adapter)
    yield server.slots <= 1024 and server.max_rank <= 1024, "slots and the maximum rank are at most 1,024"
    late = not any(adapter.at_startup for adapter in case.adapters)
    roomy = server.slots > len(case.adapters) and server.slots_before <= 1 << 13
    yield (
        not server.slots_before or (late and roomy),
        "slots_before needs late loads, and a slot for every adapter",
    )
    yield server.chunk in (16, 32, 64, 128), "the chunk size is 16, 32, 64 or 128"
    yield server.targets in ("listed", "all") or not late, "nothing to infer targets from"
    yield server.targets == "listed" or not server.listed_targets, "listed_targets needs targets to be listed"
    yield (
        not server.virtual_experts or (model.experts and server.backend != "triton_v2"),
        "no virtual experts here",
    )
    expert_adapters = [a for a in case.adapters if any(target.startswith("experts.") for target in a.targets)]
    yield (
        not server.declare_shared_outer or all(a.shared_outer for a in expert_adapters),
        "not all are shared-outer",
    )
    yield not server.declare_shared_outer or expert_adapters, "no expert is adapted"
    yield (
        not case.live or (layout.tp <= MOST_LIVE_RANKS and not layout.sampled_ranks),
        "live ranks: up to 16, all run",
    )
    yield not (case.live and layout.dp > 1) or family.whole_forward, no_forward_pass(model)
    yield (
        not (case.live and layout.ep > 1) or family.loads_under_ep,
        f"SGLang cannot load {model.family}'s unquantized weights under EP",
    )
    graphs = server.graph_batch or server.graph_tokens
    yield not server.graph_tokens or layout.dp == 1, "DP attention has no prefill graph"
    yield (
        not (graphs and model.fused_shared_expert),
        "graph buffers are not sized for a fused shared expert here",
    )
    if server.tokens_before:
        yield layout.tp == 1 and not graphs, "tokens_before is for one rank, without graphs"
        yield all(batch.mode == "prefill" for batch in case.batches), "tokens_before is for prefills"
        yield server.slots > len(case.adapters), "tokens_before needs a slot for the base model"
        yield all(site.name != "lm_head" for site in targeted_sites(case)), "the LM head sees no such tokens"
    yield (
        model.routed_scale == 1 or (family.routed_scale and model.experts),
        "routed_scale is for the experts of a family that has it",
    )
    if family.pool_only:
        in_decoder = all(site.layer is not None for site in targeted_sites(case))
        yield in_decoder, f"of {model.family}, only the decoder layers are sized and sliced"
    yield not server.whole_dense_mlps or family.whole_dense_mlps, f"{model.family} has no whole dense MLPs"
    if server.bare:
        yield from _bare_rules(case)
    for batch in case.batches:
        yield from _batch_rules(case, batch)
    if not kind.allocates_only:
        widths = (
            model.hidden,
            model.head_size,
            model.rope_size,
            model.q_latent,
            model.kv_latent,
            model.state_size,
        )
        yield all(width % 8 == 0 for width in widths), "widths must be multiples of 8"
        yield is_small_enough_to_build(case), "the model is too large to build"


def is_small_enough_to_build(case: ServingCase) -> bool:
    size = sum(site.rows * site.inputs * (site.experts or 1) for site in sites(case.model))
    return case.kind.allocates_only or size <= MOST_ELEMENTS * (32 if case.kind.calls_hooks else 1)


def _first_broken(rules: Rules) -> str | None:
    # Lazily, since a rule may rely on the ones before it.
    return next((reason for holds, reason in rules if not holds), None)


def problem(case: Case) -> str | None:
    if case.check not in kinds():
        return f"there is no check {case.check[:40]!r}; there are {', '.join(kinds())}"
    return _first_broken(kinds()[case.check].rules(case))
