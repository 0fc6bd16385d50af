"""Cases about getting weights in: adapter files, tensors, and updates of the base model."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import Adapter, Batch, Flaw, Layout, Load, Model, Request, ServingCase, Update
from ..models.family import MOE
from ..models.registry import SIMPLEST_DENSE, SIMPLEST_MOE, families_that, sites
from . import adapters, batches, layers, models, serving, space
from .space import Draw, one_in, pick

_LATENT = families_that(lambda family: family.whole_forward and family.latent_attention)
_WHOLE_MOE = families_that(lambda family: family.whole_forward and family.may_have_experts)
_WHOLE_DENSE = families_that(lambda family: family.whole_forward and not family.may_have_experts)
# Each path that an embedding table has in a checkpoint, as far as SGLang serves it.
_EMBEDDING_PATHS = models.one_for_each(
    models.whole_models_first(
        lambda family: family.embedding.rpartition(".")[2] not in family.unserved_targets
    ),
    lambda family: family.embedding,
)


def _one_request_each(case: ServingCase, tokens: int) -> tuple[Batch, ...]:
    dp = case.layout.dp
    return (Batch(tuple(Request(index, tokens, index % dp) for index in range(len(case.adapters)))),)


@st.composite
def adapter_file_cases(draw: Draw, moe: bool) -> ServingCase:
    model = serving.model_for(
        draw, models.MOE_FAMILIES if moe else models.RUNNING_FAMILIES, Layout(), moe or one_in(draw, 2)
    )
    scope = serving.experts if moe else pick(draw, (serving.dense, serving.attention, serving.anywhere))
    server = serving.server_for(draw, ("triton", "csgmv"))
    case = serving.with_adapters(draw, "layers", model, Layout(), server, scope, most_sites=2)
    case = replace(case, adapters=case.adapters[:1] if one_in(draw, 2) else case.adapters[:2])
    late = one_in(draw, 3)
    if not late or one_in(draw, 2):
        case = serving.with_last_adapter(case, adapters.odd(draw, model, case.adapters[-1], server.max_rank))
    case = serving.with_last_adapter(case, case.adapters[-1])
    case = serving.with_outer_as_expert_0(case) if moe and one_in(draw, 3) else case
    everything = len(case.adapters) == 1 and late
    targets = pick(
        draw, ("listed", "listed", "all") if everything else ("listed", "listed", "all", "inferred")
    )
    case = replace(case, server=replace(case.server, targets=targets, strict_loading=one_in(draw, 5)))
    case = replace(case, steps=_one_request_each(case, 3))
    return serving.loaded_late(case, {len(case.adapters) - 1}) if late else case


@st.composite
def key_order_cases(draw: Draw) -> ServingCase:
    """Numbered experts beside a matrix that they share. Among all the odd forms, this one would be too rare."""
    model = serving.model_for(draw, _WHOLE_MOE, Layout(), True, {"one layer"})
    server = serving.server_for(draw, ("triton", "csgmv"))
    case = serving.with_adapters(draw, "layers", model, Layout(), server, serving.experts)
    mixed = replace(case.adapters[0], shared_outer=True, expert_format="numbered")
    mixed = replace(mixed, source="bin", key_order=pick(draw, range(8)))
    case = replace(case, adapters=(mixed,), server=replace(case.server, declare_shared_outer=True))
    return replace(case, steps=_one_request_each(case, 3))


@st.composite
def vocabulary_file_cases(draw: Draw) -> ServingCase:
    model = serving.model_for(draw, _EMBEDDING_PATHS, Layout(), False)
    server = serving.server_for(draw, ("triton", "csgmv"))
    case = serving.with_adapters(draw, "layers", model, Layout(), server, serving.vocabulary)
    last = replace(case.adapters[-1], base_copies=one_in(draw, 2), lists_base_tokens=one_in(draw, 3))
    rename = pick(draw, (None, adapters.with_swapped_suffixes, adapters.with_other_names))
    last = rename(model, last) if rename else last
    # safetensors sorts its keys, which puts a copy before the update that it could overwrite.
    last = replace(last, source="bin", key_order=pick(draw, range(8))) if one_in(draw, 2) else last
    case = serving.with_last_adapter(case, last)
    return replace(case, steps=_one_request_each(case, 3))


@st.composite
def tensor_cases(draw: Draw) -> ServingCase:
    layout = pick(
        draw,
        (Layout(), Layout(2), Layout(2, 2), Layout(2, 1, 2), Layout(space.current().live_tp[-1] // 2 or 1)),
    )
    moe = layout.ep > 1 or layout.dp > 1 or one_in(draw, 2)
    model = serving.model_for(draw, layers.DP_FAMILIES if moe else (SIMPLEST_DENSE,), layout, moe)
    server = serving.server_for(draw, ("triton",))
    case = serving.with_adapters(draw, "layers", model, layout, server, serving.in_decoder, most_sites=2)
    case = serving.all_pinned(case) if layout.dp > 1 else case
    sent = tuple(
        replace(a, source=pick(draw, ("tensors", "bucket")), key_order=pick(draw, (0, 1, 2)))
        for a in case.adapters
    )
    outer = any(adapter.shared_outer for adapter in sent)
    case = replace(case, adapters=sent, server=replace(case.server, declare_shared_outer=outer))
    case = serving.loaded_late(replace(case, steps=_one_request_each(case, 2)), range(len(sent)))
    if one_in(draw, 3):
        flaws: tuple[Flaw, ...] = ("payload-count", "rank-too-large", "replicas")
        return replace(
            case, steps=(Load(0, flaw=pick(draw, flaws[: 3 if layout.dp == 1 else 2])), *case.steps)
        )
    return case


def _updates(draw: Draw) -> tuple[Update, ...]:
    return tuple(
        Update(pick(draw, (1, 2, 3, 5, 64)), pick(draw, range(8))) for _ in range(pick(draw, (1, 1, 2)))
    )


@st.composite
def update_cases(draw: Draw) -> ServingCase:
    layout = Layout(2, pick(draw, (1, 2))) if one_in(draw, 4) else Layout()
    # Latent attention derives weights of its own after a load, so it counts twice.
    families = [*_LATENT, *_LATENT, *(name for name in _WHOLE_MOE if name not in _LATENT)]
    if layout.ep == 1:
        families += _WHOLE_DENSE
    model = serving.model_for(draw, families, layout, not one_in(draw, 4))
    server = serving.server_for(draw, ("triton", "csgmv"))
    scope = pick(draw, (serving.attention, serving.anywhere))
    case = serving.with_adapters(draw, "layers", model, layout, server, scope, most_sites=4)
    batch = batches.batch(draw, model, serving.history_of(case), "prefill")
    return replace(case, steps=(*_updates(draw), batch))


@st.composite
def packing_cases(draw: Draw) -> ServingCase:
    experts = pick(draw, (2, 3, 8))
    model = Model(SIMPLEST_MOE, (MOE,), pick(draw, (128, 256)), experts=experts, top_k=pick(draw, (1, 2)))
    model = replace(model, expert_inner=pick(draw, (128, 256)), packing=pick(draw, ("wna16", "marlin")))
    targets = tuple(part.target for site in sites(model) if site.experts for part in site.parts)
    server = replace(serving.server_for(draw, ("triton", "csgmv")), graph_batch=pick(draw, (1, 4, 32)))
    steps = (Update(),) if one_in(draw, 2) else ()
    return ServingCase(
        "packing", model, Layout(), server, (Adapter(targets=targets),), steps, seed=space.seed(draw)
    )
