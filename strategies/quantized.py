"""Cases whose base weights are quantized."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.quantized import BLOCK, FORMATS
from ..cases.types import Adapter, Backend, EngineCase, Layout, Model, Packing, Server, ServingCase, Update
from ..models.family import DENSE, MOE
from ..models.registry import FAMILIES, SIMPLEST_MOE, families_that
from . import adapters, serving, space, triton_v2
from .space import Draw, one_in, pick

_WITH_EXPERTS = families_that(lambda family: family.whole_forward and family.may_have_experts)
# No format quantizes the embeddings or the LM head, so with those the update meets no wrapper.
_UPDATED_UNDER = (serving.in_decoder, serving.attention, serving.vocabulary)


def _experts(draw: Draw, family: str, layout: Layout) -> Model:
    inner, experts = BLOCK * layout.moe_tp * pick(draw, (1, 2)), pick(draw, (2, 4))
    return Model(
        family,
        (MOE,),
        BLOCK * pick(draw, (1, 2)),
        heads=layout.tp,
        kv_heads=layout.tp,
        head_size=BLOCK,
        experts=experts,
        top_k=pick(draw, (2, 1)),
        expert_inner=inner,
        shared_inner=inner if FAMILIES[family].needs_shared_expert else 0,
    )


def _served(
    draw: Draw, model: Model, layout: Layout, backends: tuple[Backend, ...], scope: adapters.Scope
) -> ServingCase:
    server = serving.server_for(draw, backends)
    server = replace(server, dtype="bfloat16") if server.dtype == "float32" else server
    case = serving.with_adapters(draw, "layers", model, layout, server, scope, most_sites=2)
    powers_of_two = tuple(replace(a, alpha=a.rank * pick(draw, (1.0, 2.0, 0.5))) for a in case.adapters)
    case = replace(case, adapters=powers_of_two, tier="exact")
    return serving.with_batches(draw, case, {"one batch"}, graphs=layout.tp == 1 and one_in(draw, 4))


def _model(draw: Draw, packing: Packing, may_be_split: bool = True) -> tuple[Model, Layout]:
    is_4_bit = FORMATS[packing].levels == "int4"
    family = pick(draw, _WITH_EXPERTS if is_4_bit else families_that(lambda family: family.loads_8_bits))
    moe = FAMILIES[family].may_have_experts
    layout = _layout(draw, moe) if may_be_split else Layout()
    dense = Model(family, (DENSE,), BLOCK * pick(draw, (1, 2)), layout.tp, layout.tp, BLOCK, inner=2 * BLOCK)
    return replace(_experts(draw, family, layout) if moe else dense, packing=packing), layout


def _layout(draw: Draw, moe: bool) -> Layout:
    return Layout(2, pick(draw, (1, 2)) if moe else 1) if one_in(draw, 4) else Layout()


def _layer_case(draw: Draw, packing: Packing, scope: adapters.Scope | None = None) -> ServingCase:
    model, layout = _model(draw, packing)
    # Of quantized experts, triton_v2 takes only FP8 in blocks.
    takes_v2 = packing == "fp8" or not model.experts
    backends: tuple[Backend, ...] = ("triton", "csgmv", "triton_v2") if takes_v2 else ("triton", "csgmv")
    return _served(
        draw, model, layout, backends, scope or (serving.experts if model.experts else serving.dense)
    )


def _runs_marlin() -> bool:
    return space.current().has_a_gpu and space.current().builds_marlin


def _updatable(draw: Draw) -> Packing:
    """SGLang's other methods cannot load twice, even without LoRA."""
    return pick(draw, ("fp8", "gptq", "fp8", "marlin" if _runs_marlin() else "gptq"))


@st.composite
def fp8_cases(draw: Draw) -> ServingCase:
    return _layer_case(draw, "fp8")


@st.composite
def other_8_bit_cases(draw: Draw) -> ServingCase:
    return _layer_case(draw, pick(draw, ("fp8-tensor", "fp8-channel", "w8a8-fp8", "int8", "w8a8-int8")))


@st.composite
def fp8_expert_plan_cases(draw: Draw) -> ServingCase:
    """triton_v2 runs the base experts itself, and quantizes what it hands to their down projection."""
    layout = _layout(draw, moe=True)
    model = replace(_experts(draw, SIMPLEST_MOE, layout), packing="fp8")
    case = _served(draw, model, layout, ("triton_v2",), serving.experts)
    return triton_v2.with_both_phases(draw, case, one_in(draw, 2))


@st.composite
def four_bit_cases(draw: Draw) -> ServingCase:
    on_marlin = _runs_marlin() and not one_in(draw, 3)
    return _layer_case(draw, "marlin" if on_marlin else pick(draw, ("wna16", "wna16", "gptq")))


@st.composite
def update_cases(draw: Draw) -> ServingCase:
    case = _layer_case(draw, _updatable(draw), pick(draw, _UPDATED_UNDER))
    update = Update(pick(draw, (1, 2, 5)), pick(draw, range(4)))
    return replace(case, steps=(update, *case.steps))


def updatable_engine(draw: Draw) -> EngineCase:
    """A server with no history yet."""
    model, _ = _model(draw, _updatable(draw), may_be_split=False)
    # In half precision, a router's choice is seldom beyond doubt.
    model = replace(model, hidden=BLOCK, experts=2, top_k=2) if model.experts else model
    groups = adapters.target_groups(model, pick(draw, _UPDATED_UNDER))
    adapter = Adapter(2, 4.0, pick(draw, groups))
    server = Server(pick(draw, ("float16", "bfloat16")), pick(draw, ("csgmv", "triton")), max_rank=2)
    return EngineCase(model=model, server=server, adapters=(adapter,), tier="real", seed=space.seed(draw))
