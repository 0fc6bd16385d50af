"""Cases that run batches through wrapped layers and whole models, on one rank or on several."""

from collections.abc import Sequence

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases import far_slots, shapes
from ..cases.types import Backend, Batch, Layout, Mode, Model, Request, ServingCase
from ..models.family import DENSE
from ..models.registry import FAMILIES, SIMPLEST_DENSE, families_that, family_of, sites
from ..models.sites import Site
from . import batches, models, pool, serving, space
from .adapters import Scope, on_experts
from .space import Draw, one_in, pick, some

DP_FAMILIES = families_that(
    lambda family: family.whole_forward and family.may_have_experts and family.dp_attention
)
_LATENT_FAMILIES = families_that(lambda family: family.latent_attention)
_LOGPROB_FAMILIES = (
    *families_that(lambda family: family.whole_forward and not family.always_has_experts),
    *families_that(lambda family: family.whole_forward and family.always_has_experts),
)
_MODES: tuple[Mode, ...] = ("decode", "decode", "verify", "prefill")
_TILED_AXES = (*[("tokens",), ("rank",)] * 2, ("tokens", "rank"), ("tokens", "hidden"), ("tokens", "inner"))


def live_layout(draw: Draw, moe: bool) -> Layout:
    tp = pick(draw, space.current().live_tp)
    return Layout(tp, pick(draw, models.divisors(tp)) if moe else 1)


def _families(scope: Scope, backends: Sequence[Backend]) -> Sequence[str]:
    is_v2 = "triton_v2" in backends
    if scope is serving.experts:
        # triton_v2 declines experts with biases.
        return [name for name in models.MOE_FAMILIES if not (is_v2 and FAMILIES[name].expert_biases)]
    with_dense_mlps = models.whole_models_first(lambda family: DENSE in family.layer_kinds)
    if is_v2:
        return (SIMPLEST_DENSE, *with_dense_mlps)
    return (SIMPLEST_DENSE, SIMPLEST_DENSE, *models.RUNNING_FAMILIES)


@st.composite
def layer_cases(
    draw: Draw,
    scope: Scope,
    backends: Sequence[Backend] = serving.BACKENDS,
    ranks: bool = False,
    graphs: bool = False,
) -> ServingCase:
    moe = scope is serving.experts
    layout = live_layout(draw, moe) if ranks else Layout()
    large = set() if ranks or (graphs and not one_in(draw, 4)) else serving.large_sizes(draw)
    families = [
        name for name in _families(scope, backends) if layout.ep == 1 or FAMILIES[name].loads_under_ep
    ]
    model = serving.model_for(draw, families, layout, moe or one_in(draw, 2), large)
    server = serving.server_for(draw, backends, large)
    if scope is serving.vocabulary and one_in(draw, 8):
        # The embedding kernels take 128 of the rank at a time.
        server = replace(server, max_rank=space.current().large_max_ranks[-1])
    case = serving.with_adapters(draw, "layers", model, layout, server, scope, most_sites=2)
    return serving.with_batches(draw, case, large, graphs)


@st.composite
def tiled_cases(draw: Draw) -> ServingCase:
    """One dense site, with more than one tile along one or two of its axes."""
    large = set(pick(draw, _TILED_AXES))
    model = serving.model_for(draw, (SIMPLEST_DENSE,), Layout(), False, large)
    server = serving.server_for(draw, ("triton", "triton", "csgmv"), large)
    case = serving.with_adapters(draw, "layers", model, Layout(), server, serving.anywhere, most_sites=1)
    return serving.with_batches(draw, case, large)


@st.composite
def absorbed_cases(draw: Draw) -> ServingCase:
    layout = Layout(2) if one_in(draw, 8) else Layout()
    large = serving.large_sizes(draw, ("inner", "head", "rank", "tokens"))
    model = serving.model_for(draw, _LATENT_FAMILIES, layout, False, large | {"one layer"})
    server = serving.server_for(draw, ("triton", "csgmv", "triton", "csgmv", "triton_v2"), large)
    case = serving.with_adapters(
        draw, "layers", model, layout, replace(server, absorb_prefill=True), serving.latent_keys_and_values
    )
    return serving.with_batches(draw, case, large, graphs=layout.tp == 1 and one_in(draw, 3))


@st.composite
def tuned_shape_cases(draw: Draw) -> ServingCase:
    """csgmv has tuned tiles, and splits its sums, for a few real widths and ranks alone."""
    width, rank = pick(draw, ((4096, 32), (12288, 32), (4096, 32), (1024, 64), (2048, 64), (3072, 64)))
    model = Model(hidden=width) if width != 12288 and one_in(draw, 2) else Model(inner=width)
    server = replace(serving.server_for(draw, ("csgmv",)), dtype="bfloat16", max_rank=rank, split_k=True)
    server = replace(server, chunk=16) if rank == 32 else replace(server, tiles_of="NVIDIA H200")

    def is_wide(site: Site) -> bool:
        return site.inputs == width and site.layer is not None

    case = serving.with_adapters(draw, "layers", model, Layout(), server, is_wide, most_sites=1)
    return serving.with_batches(draw, case, {"tokens"} if one_in(draw, 6) else {"one batch"})


@st.composite
def long_graph_cases(draw: Draw) -> ServingCase:
    """A prefill graph of more chunks than the least that its buffers are given."""
    server = replace(serving.server_for(draw, ("csgmv", "triton")), chunk=16)
    case = serving.with_adapters(draw, "layers", Model(), Layout(), server, serving.dense, most_sites=1)
    askers = [*range(len(case.adapters)), None][: case.server.slots]
    long = Batch(tuple(Request(asker, pick(draw, (97, 129, 300))) for asker in askers))
    server = replace(case.server, graph_tokens=long.tokens + pick(draw, (0, 3)))
    short = Batch((Request(0, pick(draw, (1, 3, 17))),), graph_padding=pick(draw, (server.graph_tokens, 1)))
    return replace(case, server=server, steps=(long, short))


@st.composite
def shrinking_graph_cases(draw: Draw) -> ServingCase:
    """Ever smaller batches in one graph. With an adapter in every slot, nothing left behind is harmless."""
    latent = one_in(draw, 3)
    scope = serving.latent_keys_and_values if latent else serving.anywhere
    server = replace(serving.server_for(draw, ("csgmv", "triton")), absorb_prefill=latent)
    model = Model(pick(draw, _LATENT_FAMILIES) if latent else SIMPLEST_DENSE)
    case = serving.with_adapters(draw, "layers", model, Layout(), server, scope, most_sites=1)
    # The absorbed kernels are the ones that look past a verify batch's last request.
    count, mode = len(case.adapters), "verify" if latent and one_in(draw, 2) else pick(draw, _MODES)
    tokens = 1 if mode == "decode" else pick(draw, (2, 3, 17))
    first = (*range(count), *(pick(draw, range(count)) for _ in range(pick(draw, (0, 1, 2)))))
    askers = [first, *(some(draw, first[::-1], 1, most) for most in (max(1, len(first) - 1), 2))]
    steps = tuple(
        Batch(tuple(Request(asker, tokens) for asker in each), mode, graph_padding=pick(draw, (0, 0, 1, 64)))
        for each in askers
    )
    size = len(first) + pick(draw, (0, 1))
    graph = {"graph_tokens": size * tokens} if mode == "prefill" else {"graph_batch": size}
    slots = count + pick(draw, (1, 1, 0) if latent else (0, 0, 1))
    return replace(case, server=replace(case.server, slots=slots, **graph), steps=steps)


def any_kernel_cases() -> st.SearchStrategy[ServingCase]:
    scopes = (serving.dense, serving.vocabulary, serving.experts)
    backends: tuple[Backend, ...] = ("triton", "csgmv", "triton_v2")
    return st.one_of([layer_cases(scope, [backend]) for scope in scopes for backend in backends])


@st.composite
def published_twin_cases(draw: Draw) -> ServingCase:
    shape = pick(draw, list(space.current().models.values()))
    layout = pool.published_layout(draw, shape, (2,))
    layout = layout if family_of(shape).loads_under_ep else Layout(layout.tp)
    model, server = shapes.twin(shape, layout), serving.server_for(draw, serving.BACKENDS)
    case = serving.with_adapters(draw, "layers", model, layout, server, serving.anywhere, most_sites=2)
    # A numbered adapter for hundreds of experts takes seconds to load.
    packed = tuple(replace(a, expert_format="packed") if on_experts(a) else a for a in case.adapters)
    requests = (Request(0, 1), Request(len(packed) - 1, 1))
    return replace(case, adapters=packed, steps=(Batch(requests),))


def dp_layout(draw: Draw) -> Layout:
    tp = pick(draw, [tp for tp in space.current().live_tp if tp <= 4])
    return Layout(tp, pick(draw, models.divisors(tp)), tp if tp == 2 or not one_in(draw, 6) else 2)


@st.composite
def dp_cases(draw: Draw, graphs: bool = False) -> ServingCase:
    layout = dp_layout(draw)
    model = serving.model_for(draw, DP_FAMILIES, layout, True)
    server = serving.server_for(draw, ("triton",) * 7 + ("csgmv",))
    scope = pick(draw, (serving.experts, serving.in_decoder))
    case = serving.all_pinned(serving.with_adapters(draw, "layers", model, layout, server, scope))
    history = serving.history_of(case)
    modes: tuple[Mode, ...] = ("decode", "decode", "decode", "prefill") if graphs else ("prefill", "decode")
    steps = [
        batches.dp_batch(draw, history, layout.dp, pick(draw, modes)) for _ in range(pick(draw, (1, 2, 2)))
    ]
    if graphs:
        steps = [replace(batch, graph_padding=pick(draw, (0, 1, 2))) for batch in steps]
        sizes = {"graph_batch": pick(draw, (3, 4, 2)), "graph_surplus": pick(draw, (0, 2))}
        case = replace(case, server=replace(case.server, **sizes))
    return replace(case, steps=tuple(steps))


@st.composite
def logprob_cases(draw: Draw) -> ServingCase:
    family = pick(draw, _LOGPROB_FAMILIES)
    moe = FAMILIES[family].may_have_experts
    if family in DP_FAMILIES and one_in(draw, 3):
        layout = dp_layout(draw)
    else:
        layout = Layout() if one_in(draw, 2) else live_layout(draw, moe)
    layout = layout if layout.tp <= 4 else Layout()
    model = serving.model_for(draw, (family,), layout, moe)
    server = serving.server_for(draw, ("triton",) if layout.dp > 1 else space.current().logprob_backends)
    # In half precision, the worst case of a whole model's rounding is as large as an adapter's effect.
    server = replace(server, dtype="float32")
    server = replace(server, absorb_prefill=FAMILIES[family].latent_attention and one_in(draw, 2))
    server = replace(server, logit_chunk=pick(draw, (0, 2, 3)))
    # Under DP attention the LM head has a routing of its own, and only this check reaches it.
    scope = serving.vocabulary if layout.dp > 1 and one_in(draw, 2) else serving.anywhere
    case = serving.with_adapters(
        draw, "logprobs", model, layout, server, scope, most_sites=pick(draw, (4, 12))
    )
    case = serving.all_pinned(case) if layout.dp > 1 else case
    batch = batches.dp_batch(draw, serving.history_of(case), layout.dp, "prefill", mixed=False)
    return replace(case, steps=(replace(batch, scores_prompt=True),))


@st.composite
def far_slot_cases(draw: Draw) -> ServingCase:
    """A pool so large that the adapter's slot starts past element 2**31 of a buffer."""
    moe = one_in(draw, 2)
    hidden, inner = pick(draw, far_slots.WIDTHS)
    virtual = moe and one_in(draw, 2)
    model = far_slots.model_with(hidden, inner, moe, virtual)
    site = pick(draw, [site for site in sites(model) if bool(site.experts) == moe])
    server = replace(serving.server_for(draw, ("triton", "csgmv")), virtual_experts=virtual)
    return replace(far_slots.case_on(model, site, server), seed=space.seed(draw))
