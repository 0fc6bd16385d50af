"""Cases whose base weights are quantized."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.quantized import BLOCK
from ..cases.types import Backend, Layout, Model, ServingCase
from ..models.family import DENSE, MOE
from ..models.registry import FAMILIES, SIMPLEST_MOE, families_that
from . import adapters, serving, space, triton_v2
from .space import Draw, one_in, pick

_WITH_EXPERTS = families_that(lambda family: family.whole_forward and family.may_have_experts)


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


def _served(draw: Draw, model: Model, layout: Layout, backends: tuple[Backend, ...]) -> ServingCase:
    server = serving.server_for(draw, backends)
    server = replace(server, dtype="bfloat16") if server.dtype == "float32" else server
    scope: adapters.Scope = serving.experts if model.experts else serving.dense
    case = serving.with_adapters(draw, "layers", model, layout, server, scope, most_sites=2)
    powers_of_two = tuple(replace(a, alpha=a.rank * pick(draw, (1.0, 2.0, 0.5))) for a in case.adapters)
    case = replace(case, adapters=powers_of_two, tier="exact")
    return serving.with_batches(draw, case, {"one batch"}, graphs=layout.tp == 1 and one_in(draw, 4))


def _layout(draw: Draw, moe: bool) -> Layout:
    return Layout(2, pick(draw, (1, 2)) if moe else 1) if one_in(draw, 4) else Layout()


@st.composite
def fp8_cases(draw: Draw) -> ServingCase:
    family = pick(draw, families_that(lambda family: family.loads_fp8_blocks))
    moe = FAMILIES[family].may_have_experts
    layout = _layout(draw, moe)
    dense = Model(family, (DENSE,), BLOCK * pick(draw, (1, 2)), layout.tp, layout.tp, BLOCK, inner=2 * BLOCK)
    model = _experts(draw, family, layout) if moe else dense
    return _served(draw, replace(model, packing="fp8"), layout, ("triton", "csgmv", "triton_v2"))


@st.composite
def fp8_expert_plan_cases(draw: Draw) -> ServingCase:
    """triton_v2 runs the base experts itself, and quantizes what it hands to their down projection."""
    layout = _layout(draw, moe=True)
    model = replace(_experts(draw, SIMPLEST_MOE, layout), packing="fp8")
    return triton_v2.with_both_phases(draw, _served(draw, model, layout, ("triton_v2",)), one_in(draw, 2))


@st.composite
def four_bit_cases(draw: Draw) -> ServingCase:
    layout = _layout(draw, moe=True)
    model = _experts(draw, pick(draw, _WITH_EXPERTS), layout)
    on_marlin = space.current().has_a_gpu and space.current().builds_marlin and not one_in(draw, 3)
    # triton_v2 declines 4-bit integers.
    return _served(
        draw, replace(model, packing="marlin" if on_marlin else "wna16"), layout, ("triton", "csgmv")
    )
