"""Cases about the pool's buffers, one rank at a time."""

from hypothesis import assume
from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.checks import kinds
from ..cases.limits import excess
from ..cases.types import Layout, Model, ServingCase
from ..cases.validity import is_small_enough_to_build, layout_problem
from ..models.family import DENSE
from ..models.registry import FAMILIES, families_that, family_of
from . import adapters, models, serving, space
from .adapters import Scope
from .space import Draw, one_in, pick

_POOL_ONLY = families_that(lambda family: family.pool_only)
# No other property reaches the slicer of a family that does not run, or a config without a head size.
_ATTENTION_FAMILIES = (
    *FAMILIES,
    *_POOL_ONLY,
    *_POOL_ONLY,
    *families_that(lambda family: family.infers_head_size),
)


def _wide_layout(draw: Draw, family: str, moe: bool) -> Layout:
    tp = pick(draw, models.WIDE_TP)
    ep = pick(draw, models.divisors(tp)) if moe and one_in(draw, 2) else 1
    dp = (
        pick(draw, (tp, *models.divisors(tp)))
        if FAMILIES[family].dp_attention and moe and one_in(draw, 5)
        else 1
    )
    return models.sampled(draw, Layout(tp, ep, dp))


def _within_the_limits(case: ServingCase) -> ServingCase:
    """Widths and experts grow with the ranks, so the widest layouts can draw more than can be run."""
    assume(is_small_enough_to_build(case) and not excess(case))
    return case


def _pool_case(draw: Draw, check: str, model: Model, layout: Layout, scope: Scope) -> ServingCase:
    server = serving.server_for(draw, ("triton",) if layout.dp > 1 else serving.BACKENDS)
    has_dense_mlp = family_of(model).whole_dense_mlps and DENSE in model.layers
    server = replace(server, whole_dense_mlps=has_dense_mlp and one_in(draw, 2))
    loads = not kinds()[check].allocates_only
    case = serving.with_adapters(draw, check, model, layout, server, scope, most_sites=3 if loads else 8)
    if not loads:
        outer = any(adapter.shared_outer for adapter in case.adapters)
        late = tuple(replace(adapter, at_startup=False) for adapter in case.adapters)
        return replace(case, adapters=late, server=replace(case.server, declare_shared_outer=outer))
    if layout.dp > 1:
        return serving.all_pinned(case)
    if one_in(draw, 4):
        last = adapters.partial(draw, model, case.adapters[-1], server.max_rank)
        case = serving.with_last_adapter(case, last)
    return serving.with_outer_as_expert_0(case) if one_in(draw, 2) else case


@st.composite
def pool_cases(draw: Draw, check: str, scope: Scope) -> ServingCase:
    others = _ATTENTION_FAMILIES if scope is serving.attention else models.RUNNING_FAMILIES
    family = pick(draw, models.MOE_FAMILIES if scope is serving.experts else others)
    moe = (
        scope is serving.experts
        or FAMILIES[family].always_has_experts
        or (family in models.MOE_FAMILIES and one_in(draw, 2))
    )
    layout = _wide_layout(draw, family, moe)
    model = serving.model_for(draw, (family,), layout, moe)
    if FAMILIES[family].infers_head_size and scope is serving.attention and layout.tp <= 8:
        # Its config then gives no head size. With more ranks, such a model would be too large to build.
        model = replace(model, hidden=model.heads * model.head_size)
    return _within_the_limits(_pool_case(draw, check, model, layout, scope))


@st.composite
def inkling_expert_cases(draw: Draw) -> ServingCase:
    """A bank of shared experts has buffers of its own, and one more form in an adapter's file."""
    family = pick(draw, families_that(lambda family: family.shared_expert_bank))
    layout = _wide_layout(draw, family, True)
    model = serving.model_for(draw, (family,), layout, True)
    case = _pool_case(
        draw, pick(draw, ("slicing", "slicing", "slicing", "sizing")), model, layout, serving.experts
    )
    saved = []
    for adapter in case.adapters:
        flat = adapter.shared_outer and adapter.expert_format == "packed" and not one_in(draw, 3)
        adapter = replace(adapter, flat_shared=flat)
        saved.append(adapters.with_other_names(model, adapter) if one_in(draw, 2) else adapter)
    # They need this backend.
    server = replace(case.server, backend="triton", chunk=16)
    return _within_the_limits(replace(case, adapters=tuple(saved), server=server))


def published_layout(draw: Draw, model: Model, sizes: tuple[int, ...]) -> Layout:
    layouts = [Layout(tp, ep) for tp in (1, *sizes) for ep in models.divisors(tp)]
    return pick(draw, [layout for layout in layouts if not layout_problem(model, layout)])


@st.composite
def published_sizing_cases(draw: Draw) -> ServingCase:
    model = pick(draw, list(space.current().models.values()))
    layout = models.sampled(draw, published_layout(draw, model, (2, 4, 8, 16, 32, 64)))
    return _pool_case(draw, "sizing", model, layout, serving.anywhere)
