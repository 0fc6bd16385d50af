"""Batches as production has them. The widths are the narrowest, so that they stay cheap."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import Batch, Layout, Mode, Model, Request, ServingCase
from ..models.family import MOE
from ..models.registry import SIMPLEST_DENSE, SIMPLEST_MOE, families_that
from . import serving, space
from .adapters import Scope
from .space import Draw, one_in, pick

# Each is past a power of two, at which a kernel's block, a table or a graph may end.
_REQUESTS = (67, 131, 512, 259)
_ADAPTERS = (9, 32, 17, 32)
_LONG_PROMPTS = ((1030,), (2051, 2049), (4100,))


def askers(draw: Draw) -> list[int | None]:
    """Each request's adapter. Every adapter has requests, in runs or scattered, and the base model may too."""
    requests, names = pick(draw, _REQUESTS), list[int | None](range(pick(draw, _ADAPTERS)))
    names += [None] if one_in(draw, 2) else []
    if one_in(draw, 3):
        return [names[position * len(names) // requests] for position in range(requests)]
    return [names[position * 7 % len(names)] for position in range(requests)]


def _narrowest(draw: Draw, moe: bool) -> Model:
    values, latent = space.current(), families_that(lambda family: family.latent_attention)
    width = min(values.widths)
    sizes = dict.fromkeys(("hidden", "inner", "expert_inner", "q_latent", "kv_latent"), width)
    family = SIMPLEST_MOE if moe else pick(draw, latent) if one_in(draw, 6) else SIMPLEST_DENSE
    model = replace(Model(family, head_size=min(values.head_sizes)), **sizes)
    return (
        replace(model, layers=(MOE,), experts=min(values.experts) + 1, top_k=pick(draw, (1, 2)))
        if moe
        else model
    )


def _batch(draw: Draw, names: list[int | None], mode: Mode) -> Batch:
    if mode != "prefill":
        return Batch(tuple(Request(name, 1 if mode == "decode" else 2) for name in names), mode)
    if one_in(draw, 3):
        last = max(name or 0 for name in names)
        requests = tuple(Request(last - n, tokens) for n, tokens in enumerate(pick(draw, _LONG_PROMPTS)))
    else:
        requests = tuple(Request(name, 1 + position * 5 % 13) for position, name in enumerate(names))
    return Batch(requests, scores_prompt=one_in(draw, 2))


@st.composite
def crowded_cases(draw: Draw, scope: Scope) -> ServingCase:
    model = _narrowest(draw, moe=scope is serving.experts)
    server = serving.server_for(draw, ("triton", "csgmv", "triton_v2", "torch_native"))
    case = serving.with_adapters(draw, "layers", model, Layout(), server, scope, most_sites=1)
    names = askers(draw)
    count = len(set(names) - {None})
    batch = _batch(draw, names, pick(draw, ("decode", "prefill", "decode", "prefill", "verify")))
    server = replace(case.server, slots=count + 1)
    if one_in(draw, 4):
        batch = replace(batch, graph_padding=pick(draw, (0, 3)))
        is_prefill = batch.mode == "prefill"
        graph = {"graph_tokens": batch.tokens + 3} if is_prefill else {"graph_batch": len(names) + 3}
        server = server if is_prefill and server.backend == "torch_native" else replace(server, **graph)
    adapters = tuple(case.adapters[index % len(case.adapters)] for index in range(count))
    return replace(case, server=server, adapters=adapters, steps=(batch,))
