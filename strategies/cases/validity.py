"""Says why a case is one that no release could be expected to run. A failure counts only on a valid case."""

import json
from collections.abc import Iterator

from .families import FAMILIES
from .history import History
from .sites import adapts, sites, targeted_sites
from .types import Adapter, AlignmentCase, Batch, Case, Layout, MappingCase, Model, ServingCase
from .weights import rank_of, scale_of, shares_one_a

Rules = Iterator[tuple[object, str]]

MOST_LIVE_RANKS = 16
MOST_ELEMENTS = 1 << 28
# The families whose forward pass the suite can drive.
WHOLE_FORWARD = ("llama", "qwen3_moe", "deepseek_v3")
DP_ATTENTION = ("qwen3_moe", "deepseek_v3", "qwen3_5", "gpt_oss", "nemotron_h")


def padded_vocab(model: Model) -> int:
    return -(-model.vocab // 64) * 64


def _model_rules(model: Model) -> Rules:
    yield model.family in FAMILIES, f"the family must be one of {', '.join(FAMILIES)}"
    family = FAMILIES[model.family]
    yield 0 < len(model.layers) <= 512, "a model has 1 to 512 layers"
    yield set(model.layers) <= set(family.layer_kinds), f"{model.family} has no layer of that kind"
    kinds = [layer.ffn for layer in model.layers]
    yield ("moe" in kinds) == bool(model.experts), "a model has experts if and only if it has a MoE layer"
    yield (
        bool(model.top_k) == bool(model.experts) and model.top_k <= model.experts,
        "top_k must be 1 to experts",
    )
    yield (
        model.experts or not (model.fused_shared_expert or model.packing != "none"),
        "that option needs experts",
    )
    yield (
        not model.shared_inner or (model.experts and family.shared_expert),
        "this model has no shared expert",
    )
    yield not model.output_gate or model.family == "qwen3_5", "only qwen3_5 gates its attention output"
    yield not model.attention_bias or model.family == "llama", "only llama has attention biases here"
    yield model.heads % model.kv_heads == 0, "KV heads must divide query heads"
    yield model.state_heads % model.state_key_heads == 0, "state key heads must divide state heads"

    if model.family == "llama":
        yield model.hidden % model.heads == 0, "Llama's query heads must divide its hidden size"
    if model.family == "deepseek_v3":
        yield kinds == sorted(kinds), "DeepSeek's dense layers come first"
        yield model.shared_inner or not model.experts, "DeepSeek's MoE layers have a shared expert"
        yield (
            model.shared_inner % model.expert_inner == 0,
            "DeepSeek's shared experts are as wide as the others",
        )
    if model.family == "inkling":
        yield len(set(kinds)) == 1, "Inkling has experts in every layer or in none"
        yield (
            model.shared_inner % model.expert_inner == 0 and model.shared_inner != model.expert_inner,
            "Inkling has no shared expert or several, each as wide as the others",
        )
        yield not model.shared_inner or model.expert_inner % 8 == 0, "widths must be multiples of 8"
    if model.family == "qwen3_5":
        yield len(set(kinds)) == 1, "Qwen3.5 is either dense or MoE throughout"
        full = [layer.mixer == "attention" for layer in model.layers]
        period = (*full, True).index(True) + 1
        yield (
            full == [(i + 1) % period == 0 for i in range(len(full))],
            "Qwen3.5's full attention comes at intervals",
        )


def _layout_rules(model: Model, layout: Layout) -> Rules:
    tp = layout.tp
    yield tp <= 64, "tp is at most 64"
    yield (
        tp % layout.ep == 0 and tp % layout.dp == 0,
        f"ep {layout.ep} and dp {layout.dp} must divide tp {tp}",
    )
    yield all(rank < tp for rank in layout.sampled_ranks), "sampled ranks must be below tp"
    yield layout.dp == 1 or model.family in DP_ATTENTION, f"{model.family} has no DP attention"
    yield layout.ep == 1 or model.experts, "expert parallelism needs a model with experts"
    yield model.experts % layout.ep == 0, f"{model.experts} experts do not divide among ep {layout.ep}"
    mixers, ranks = {layer.mixer for layer in model.layers}, layout.attention_tp
    yield model.heads % ranks == 0, f"{model.heads} query heads do not divide among {ranks} attention ranks"
    if not FAMILIES[model.family].latent_attention:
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
        each = model.expert_inner if model.family == "inkling" and model.shared_inner else model.shared_inner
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
    yield (
        not adapter.rank_pattern or case.check != "slicing",
        "the slicing check takes one rank for each adapter",
    )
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
        not adapter.flat_shared or (adapter.shared_outer and not plain and model.family == "inkling"),
        "flat_shared is for a packed, shared-outer adapter of Inkling",
    )
    yield (
        not adapter.plain_up_name or not FAMILIES[model.family].gated,
        "plain_up_name is for non-gated experts",
    )
    yield (
        all(old.count("{}") == new.count("{}") for old, new in adapter.renames),
        "a rename loses an expert's number",
    )
    yield (
        adapter.source in ("safetensors", "bin") or not adapter.at_startup,
        "tensors cannot be sent at start-up",
    )
    yield adapter.source in ("safetensors", "bin") or case.live, "tensors are sent to live ranks"
    yield adapter.at_startup or case.check != "slicing", "the slicing check loads at start-up"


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
        ("a decode has one token a request"),
    )
    yield (
        all(request.tokens for request in batch.requests) or (dp == 1 and case.check != "logprobs"),
        ("empty requests need one DP rank"),
    )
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
    yield (
        not batch.remote_routes or case.check == "moe-kernels",
        "remote routes are for the moe-kernels check",
    )
    yield (
        case.check != "logprobs"
        or (batch.mode == "prefill" and batch.scores_prompt and not batch.decoding_ranks),
        ("logprobs score whole prompts"),
    )


def _bare_rules(case: ServingCase) -> Rules:
    server, adapters = case.server, case.adapters
    yield case.check == "moe-kernels" and len(case.model.layers) == 1, "bare hooks are those of one MoE layer"
    yield not FAMILIES[case.model.family].interleaved, "bare buffers do not interleave gate and up"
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


def _serving_rules(case: ServingCase) -> Rules:
    model, layout, server, check = case.model, case.layout, case.server, case.check
    yield from _model_rules(model)
    yield from _layout_rules(model, layout)
    yield (
        0 < len(case.adapters) <= 64 and len(case.steps) <= 1024,
        "a case has 1 to 64 adapters and up to 1,024 steps",
    )
    for adapter in case.adapters:
        yield from _adapter_rules(case, adapter)
    yield server.slots <= 1024 and server.max_rank <= 1024, "slots and the maximum rank are at most 1,024"
    late = not any(adapter.at_startup for adapter in case.adapters)
    roomy = (
        server.slots > len(case.adapters)
        and server.slots_before <= 1 << 13
        and check in ("layers", "moe-kernels")
    )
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
    yield (
        not ((case.live and layout.dp > 1) or check == "logprobs") or model.family in WHOLE_FORWARD,
        (f"the suite cannot run {model.family}'s whole forward pass"),
    )
    yield (
        not (case.live and layout.ep > 1 and model.family == "gpt_oss"),
        ("SGLang cannot load unquantized GPT-OSS weights under EP"),
    )
    graphs = server.graph_batch or server.graph_tokens
    yield not graphs or check != "logprobs", "logprobs are taken without graphs"
    yield not server.graph_tokens or layout.dp == 1, "DP attention has no prefill graph"
    yield (
        not (graphs and model.fused_shared_expert),
        "graph buffers are not sized for a fused shared expert here",
    )
    yield (model.packing != "none") == (check == "packing"), "packed weights are for the packing check"
    yield (
        not model.fused_shared_expert or check == "moe-kernels",
        "a fused shared expert is for the moe-kernels check",
    )
    if FAMILIES[model.family].pool_only:
        in_decoder = all(site.layer is not None for site in targeted_sites(case))
        yield (
            check in ("sizing", "slicing") and in_decoder,
            f"of {model.family}, only the decoder layers are sized and sliced",
        )
    yield (
        not server.whole_dense_mlps or (model.family == "deepseek_v3" and check in ("sizing", "slicing")),
        "whole dense MLPs are DeepSeek's, and are only sized and sliced",
    )
    if server.bare:
        yield from _bare_rules(case)
    if check in ("moe-kernels", "packing"):
        yield (
            layout.tp == 1 and any(site.experts for site in targeted_sites(case)),
            f"{check} needs experts, at tp 1",
        )
        yield server.backend != "triton_v2", "triton_v2 has no MoE hooks"
    if check == "packing":
        yield server.graph_batch and not case.batches, "the packing check needs a graph, and runs no batch"
        yield model.hidden % 128 == 0 and model.expert_inner % 128 == 0, "packed widths are multiples of 128"
    elif check in ("sizing", "slicing"):
        yield not case.steps, f"the {check} check has no steps"
    else:
        yield case.batches or any(getattr(step, "flaw", None) for step in case.steps), "nothing is run"
    for batch in case.batches:
        yield from _batch_rules(case, batch)
    if check != "sizing":
        widths = (
            model.hidden,
            model.head_size,
            model.rope_size,
            model.q_latent,
            model.kv_latent,
            model.state_size,
        )
        yield all(width % 8 == 0 for width in widths), "widths must be multiples of 8"
        size = sum(site.rows * site.inputs * (site.experts or 1) for site in sites(model))
        yield size <= MOST_ELEMENTS * (32 if check == "moe-kernels" else 1), "the model is too large to build"
    yield from History(case.server.slots, case.adapters).rules(case)


def _mapping_rules(case: MappingCase) -> Rules:
    yield case.slot_ranks and case.steps, "a mapping case needs a slot and a step"
    for step in case.steps:
        yield (
            all(segment.slot < len(case.slot_ranks) for segment in step.segments),
            "a segment's slot is not there",
        )
        yield not case.buffer or step.tokens <= case.buffer, "a step does not fit the buffer"


def _alignment_rules(case: AlignmentCase) -> Rules:
    yield case.top_k <= case.experts <= 1 << 14, "top_k must be 1 to experts, and experts at most 16,384"
    yield case.block in (16, 32, 64, 128), "the block size is 16, 32, 64 or 128"
    yield 0 < sum(segment.tokens for segment in case.segments) <= 1 << 14, "there must be 1 to 16,384 tokens"
    yield all(segment.slot < case.slots for segment in case.segments), "a segment's slot is not there"


def _first_broken(rules: Rules) -> str | None:
    # Lazily, since a rule may rely on the ones before it.
    return next((reason for holds, reason in rules if not holds), None)


def problem(case: Case) -> str | None:
    if isinstance(case, MappingCase):
        return _first_broken(_mapping_rules(case))
    return _first_broken(_alignment_rules(case) if isinstance(case, AlignmentCase) else _serving_rules(case))
