"""Cases for the paths that the triton_v2 backend takes only at a real server's sizes and layouts."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import Batch, Layout, Model, Request, Server, ServingCase
from ..models.family import DENSE, MOE
from ..models.registry import SIMPLEST_DENSE, SIMPLEST_MOE
from . import serving, space
from .layers import layer_cases
from .space import Draw, one_in, pick

# It has one builder for up to 512 or 768 routes, one up to 16,384, and one for more, or for 8,192 buckets.
_SOME_ROUTES, _MANY_ROUTES = (770, 513, 1100), 16390
_BUCKETS = 8192
# With this many routes for each bucket, the last claims its places a block at a time.
_CROWDED_BUCKET = 12288
# A model wider than 4,096 on Hopper, or 8,192 on Blackwell, gets the fallback plans. Kimi K2.5 has 7,168.
_UNTUNED = (("NVIDIA H200", 4104), ("NVIDIA B200", 8200), ("NVIDIA H200", 7168))
# Around the ranks at which a tuned plan changes its tiles.
_PLANNED_RANKS = (8, 16, 24, 32, 40)


def layers_in_graphs() -> st.SearchStrategy[ServingCase]:
    scopes = (serving.anywhere, serving.experts)
    return st.one_of([layer_cases(scope, ["triton_v2"], graphs=True) for scope in scopes])


def layers_on_ranks() -> st.SearchStrategy[ServingCase]:
    scopes = (serving.experts, serving.anywhere, serving.experts)
    return st.sampled_from(scopes).flatmap(lambda scope: layer_cases(scope, ["triton_v2"], ranks=True))


def _server_with(draw: Draw, model: Model) -> ServingCase:
    scope = serving.experts if model.experts else serving.dense
    server = serving.server_for(draw, ("triton_v2",))
    return serving.with_adapters(draw, "layers", model, Layout(), server, scope, most_sites=1)


def _prefill(draw: Draw, case: ServingCase, tokens: int) -> ServingCase:
    """Every adapter and the base model have a share. A second batch meets what the first has left."""
    askers = [*range(len(case.adapters)), None][: case.server.slots]
    short = [Request(asker, pick(draw, (1, 3, 17))) for asker in (*askers[1:], askers[0])]
    requests = (Request(askers[0], tokens), *short)
    return replace(case, steps=(Batch(requests), Batch(requests[::-1]))[: 1 if tokens > 1000 else 2])


def _decode(case: ServingCase, requests: int) -> Batch:
    askers = [*range(len(case.adapters)), None][: case.server.slots]
    return Batch(tuple(Request(askers[place % len(askers)]) for place in range(requests)), "decode")


@st.composite
def many_route_cases(draw: Draw) -> ServingCase:
    """A prefill with more routes, or a pool with more buckets, than one block can sort."""
    if one_in(draw, 3):
        case = _server_with(draw, Model(SIMPLEST_DENSE, (DENSE,)))
        crowding = _CROWDED_BUCKET * min(case.server.slots, 3)
        return _prefill(draw, case, pick(draw, (*_SOME_ROUTES, _MANY_ROUTES, crowding)))
    if one_in(draw, 2):
        experts = pick(draw, (64, 33))
        case = _server_with(draw, Model(SIMPLEST_MOE, (MOE,), experts=experts, top_k=2))
        case = replace(case, server=replace(case.server, slots=-(-_BUCKETS // experts)))
        return _prefill(draw, case, pick(draw, (2, 17, 70)))
    top_k = pick(draw, (2, 4, 3))
    case = _server_with(draw, Model(SIMPLEST_MOE, (MOE,), experts=top_k + pick(draw, (1, 4)), top_k=top_k))
    # So many take the experts ten times as long as a dense layer.
    routes = _MANY_ROUTES if one_in(draw, 30) else pick(draw, _SOME_ROUTES)
    return _prefill(draw, case, routes // top_k + 1)


@st.composite
def wide_decode_cases(draw: Draw) -> ServingCase:
    """Its plans for a decode go by the card, the rank, the tokens and the widths. Wide inputs split their sums."""
    width = pick(draw, (1032, 520, 2304, 4096))
    sizes = {"hidden": width} if one_in(draw, 2) else {"inner": width}
    model = replace(Model(SIMPLEST_DENSE, (DENSE,)), **sizes)
    server = serving.server_for(draw, ("triton_v2",), {"rank"} if one_in(draw, 3) else ())
    server = replace(server, tiles_of=pick(draw, space.current().tiles_of[::-1]))
    case = serving.with_adapters(
        draw, "layers", model, Layout(), server, lambda site: serving.dense(site) and site.inputs == width, 1
    )
    return replace(case, steps=(_decode(case, pick(draw, (1, 9, 3, 17, 33))),))


def with_both_phases(draw: Draw, case: ServingCase, shared_outer: bool) -> ServingCase:
    """The experts have one plan for a decode and one for a prefill, in each of the adapters' two layouts."""
    packed = tuple(replace(a, shared_outer=shared_outer, expert_format="packed") for a in case.adapters)
    case = replace(case, adapters=packed, server=replace(case.server, declare_shared_outer=shared_outer))
    prefill = Batch(tuple(replace(request, tokens=2) for request in _decode(case, 3).requests))
    return replace(case, steps=(_decode(case, pick(draw, (3, 9, 17))), prefill))


def _experts_on(draw: Draw, hidden: int, server: Server, shared_outer: bool) -> ServingCase:
    model = Model(SIMPLEST_MOE, (MOE,), hidden, experts=3, top_k=2)
    case = serving.with_adapters(draw, "layers", model, Layout(), server, serving.experts)
    return with_both_phases(draw, case, shared_outer)


@st.composite
def untuned_expert_cases(draw: Draw) -> ServingCase:
    card, hidden = pick(draw, _UNTUNED)
    server = replace(serving.server_for(draw, ("triton_v2",)), tiles_of=card)
    return _experts_on(draw, hidden, server, one_in(draw, 2))


@st.composite
def tuned_expert_cases(draw: Draw) -> ServingCase:
    card = pick(draw, ("NVIDIA B200", "NVIDIA H200", "NVIDIA B200"))
    server = serving.server_for(draw, ("triton_v2",))
    server = replace(server, tiles_of=card, max_rank=pick(draw, _PLANNED_RANKS))
    return _experts_on(draw, pick(draw, space.current().widths), server, one_in(draw, 3))
