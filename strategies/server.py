"""Cases for a running server, drawn from its own model and flags."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.running import MOST_VALUES, RunningModel
from ..cases.types import Request, Rewriting, ServerCase
from ..models.projections import Projection
from . import space
from .space import Draw, one_in, pick, some

_RANKS = (4, 8, 16, 1, 2, 3, 5, 12, 32, 64)
_TOKENS = (12, 12, 15, 16, 16, 17, 33, 65)
# A token that one layer's router sends elsewhere may meet the same experts in another.
_MOST_LAYERS_OF_EXPERTS = 4
_MOST_NEW_TOKENS = 4


def _server() -> RunningModel:
    server = space.current().server
    assert server, "these strategies need --server"
    return server


def _some_layers(draw: Draw, among: Sequence[Projection], most: int = 2) -> list[Projection]:
    """Each kind of projection in a few layers, of which one is the same for as many kinds as have it."""
    layers = sorted({one.layer for one in among if one.layer is not None})
    chosen = set(some(draw, layers, at_most=most)) if layers else set()
    for kind in dict.fromkeys(one.kind for one in among if one.layer is not None):
        if not chosen & set(
            own := [one.layer for one in among if one.kind == kind and one.layer is not None]
        ):
            chosen.add(pick(draw, own))
    return [one for one in among if one.layer is None or one.layer in chosen]


def _modules(draw: Draw, every: bool = False) -> tuple[str, ...]:
    """A fault in one module stands out best when there are few others."""
    projections = _server().projections
    kinds = list(dict.fromkeys(one.kind for one in projections))
    chosen = kinds if every or one_in(draw, 2) else some(draw, kinds, at_most=3)
    return tuple(one.path for one in _some_layers(draw, [one for one in projections if one.kind in chosen]))


def _rank(draw: Draw, modules: Sequence[str], experts: int = 0, least: int = 1) -> int:
    server = _server()
    most = max(min(server.max_rank, MOST_VALUES // max(server.values_a_rank(modules, experts), 1)), 1)
    return pick(draw, [rank for rank in (most, *_RANKS) if min(least, most) <= rank <= most])


def _case(draw: Draw, law: Any, modules: tuple[str, ...], least_rank: int = 1, **fields: Any) -> ServerCase:
    server = _server()
    if "experts" not in fields and server.values_a_rank(modules) * min(server.max_rank, 8) > MOST_VALUES:
        # All the experts of a large model leave room for the lowest ranks only.
        share = max(server.experts // 8, 1)
        fields |= {"experts": share, "first_expert": share * pick(draw, range(server.experts // share or 1))}
    return ServerCase(
        law,
        modules,
        rank=_rank(draw, modules, fields.get("experts", 0), least_rank),
        tokens=min(pick(draw, _TOKENS), server.most_tokens - _MOST_NEW_TOKENS),
        dp_rank=pick(draw, range(server.dp)),
        seed=space.seed(draw),
        **fields,
    )


def _with_other_adapters(draw: Draw, case: ServerCase) -> ServerCase:
    further = tuple(path for path in _modules(draw) if path not in case.modules)
    if _server().values_a_rank(case.modules + further, case.experts) > MOST_VALUES:
        further = ()
    return replace(case, other_modules=further, other_rank=_rank(draw, case.modules + further, case.experts))


def _with_neighbours(draw: Draw, case: ServerCase, first: int | None) -> ServerCase:
    server = _server()
    adapters = [None, *range(min(server.room, 3))] if server.room > 1 else [None, first]
    others = [
        Request(adapter, min(pick(draw, (5, 1, 3, 12, 17)), case.tokens), pick(draw, range(server.dp)))
        for adapter in (first, *(pick(draw, adapters) for _ in range(pick(draw, (0, 1, 2, 4)))))
    ]
    # The first is on another DP rank, if there is one.
    others[0] = replace(
        others[0], dp_rank=(case.dp_rank + pick(draw, range(1, server.dp) or [0])) % server.dp
    )
    position = pick(draw, range(len(others) + 1))
    return replace(
        _with_other_adapters(draw, case), before=tuple(others[:position]), after=tuple(others[position:])
    )


@st.composite
def zero_products(draw: Draw) -> ServerCase:
    """Zeros hide no other module's fault, so every kind of module is there."""
    zeros = pick(draw, ("crossed", "crossed", "crossed", "B", "A", "both"))
    return _case(draw, "zero-product", _modules(draw, every=True), least_rank=4, zeros=zeros)


def _parts_of_the_experts(draw: Draw) -> list[tuple[int, int]]:
    """The first of each part, and how many it has: the last and another EP rank's, and single experts."""
    experts = _server().experts
    share = max(experts // max(_server().ep, 2), 1)
    other = share * pick(draw, range(max(experts // share - 1, 1)))
    return [(experts - share, share), (other, share), (pick(draw, (experts - 1, *range(experts))), 1)]


@st.composite
def single_modules(draw: Draw) -> list[ServerCase]:
    """A case for each kind of module, and then for single KV heads and parts of the experts."""
    server, cases = _server(), []
    by_kind = {one.kind: [p for p in server.projections if p.kind == one.kind] for one in server.projections}
    for own in by_kind.values():
        layers = _some_layers(draw, own, _MOST_LAYERS_OF_EXPERTS if own[0].experts else 1)
        cases.append(_case(draw, "effect", tuple(one.path for one in layers), experts=0))
    for case in list(cases):
        if case.modules[0].endswith((".k_proj", ".v_proj")) and server.kv_heads > 1:
            heads = {server.kv_heads - 1, pick(draw, range(server.kv_heads - 1))}
            cases += [replace(case, kv_head=head) for head in sorted(heads)]
    if routed := [own for own in by_kind.values() if own[0].experts]:
        for first, count in _parts_of_the_experts(draw):
            own = pick(draw, routed)
            paths = tuple(one.path for one in own[:: -(-len(own) // _MOST_LAYERS_OF_EXPERTS)])
            cases.append(_case(draw, "effect", paths, experts=count, first_expert=first))
    return cases


@st.composite
def two_forms(draw: Draw) -> ServerCase:
    server, case = _server(), _case(draw, "forms", _modules(draw))
    fits = MOST_VALUES // server.values_a_rank(case.modules, case.experts)
    spare = max(min(server.max_rank, fits) - case.rank, 0)
    rewriting = Rewriting(
        reversed_ranks=not one_in(draw, 4),
        padding=pick(draw, (spare, min(spare, 1), 0)),
        doublings=pick(draw, (1, 2, 3)),
        filled=one_in(draw, 2),
        repacked=not case.experts and any(".experts." in path for path in case.modules) and one_in(draw, 2),
        dp_shift=pick(draw, range(server.dp)[::-1]),
    )
    return replace(case, rewriting=rewriting)


@st.composite
def neighbourhoods(draw: Draw) -> ServerCase:
    case = _case(draw, "neighbours", _modules(draw), asks_the_base=_server().room < 2 or one_in(draw, 3))
    # Requests on several DP ranks share a step more surely if they decode as well.
    return _with_neighbours(
        draw, replace(case, new_tokens=pick(draw, (1, 1, 3)) if _server().dp == 1 else 3), 1
    )


@st.composite
def decodes(draw: Draw) -> ServerCase:
    case = _case(draw, "decode", _modules(draw), new_tokens=_MOST_NEW_TOKENS)
    return (
        _with_neighbours(draw, case, pick(draw, [None, *range(min(_server().room, 2))]))
        if one_in(draw, 2)
        else case
    )


@st.composite
def reloads(draw: Draw) -> ServerCase:
    law = "eviction" if _server().may_fill_the_slots and one_in(draw, 3) else "reload"
    return _with_other_adapters(draw, _case(draw, law, _modules(draw)))


def own_adapters() -> list[ServerCase]:
    return [
        case
        for folder, names in _server().own.items()
        for case in (
            ServerCase("forms", names, folder),
            *(ServerCase("effect", (name,), folder) for name in names),
        )
    ]
