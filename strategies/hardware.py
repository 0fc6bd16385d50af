"""Cases at the sizes where hardware matters: each card's tuned tiles, and indices past 2**31."""

import tomllib
from pathlib import Path

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import Adapter, Batch, ImportsCase, Layout, Model, Request, ServingCase
from ..models.family import DENSE, MOE
from ..models.registry import SIMPLEST_DENSE, SIMPLEST_MOE, sites
from . import serving, space
from .space import Draw, one_in, pick

TUNED: dict[str, list[list[int]]] = tomllib.loads(Path(__file__).with_name("tuned_tiles.toml").read_text())
_FAR, _WIDE = 1 << 31, 1 << 15


def _on_experts(model: Model) -> Adapter:
    targets = tuple(part.target for site in sites(model) if site.experts for part in site.parts)
    return Adapter(targets=targets, expert_format="packed" if model.experts > 1 else "numbered")


@st.composite
def tuned_tile_cases(draw: Draw) -> ServingCase:
    """A MoE layer with the experts and the width of one of SGLang's tables, which has tiles for each batch size."""
    has_a_gpu = space.current().has_a_gpu
    # Other makers' tables have options that NVIDIA's compiler turns down.
    card = pick(draw, [card for card in TUNED if card.startswith("NVIDIA") or not has_a_gpu])
    experts, inner = pick(draw, TUNED[card])
    model = Model(SIMPLEST_MOE, (MOE,), experts=experts, top_k=min(experts, 2), expert_inner=inner)
    server = replace(serving.server_for(draw, ("triton",)), dtype="bfloat16", max_rank=16, tiles_of=card)
    tokens = pick(draw, (2, 16, 128, 512) if has_a_gpu else (1, 2, 4))
    batch = Batch((Request(0, tokens), Request(None, 1)))
    return ServingCase(
        "layers", model, Layout(), server, (_on_experts(model),), (batch,), seed=space.seed(draw)
    )


@st.composite
def far_token_cases(draw: Draw) -> ServingCase:
    """A batch so long that its last rows start past element 2**31 of a layer's input or output."""
    hidden, inner = pick(draw, ((_WIDE, 64), (64, _WIDE)))
    moe = one_in(draw, 2)
    if moe:
        hidden, inner = max(64, hidden // 2), max(64, inner // 2)
        model = Model(SIMPLEST_MOE, (MOE,), hidden, experts=2, top_k=2, expert_inner=inner)
    else:
        model = Model(SIMPLEST_DENSE, (DENSE,), hidden, head_size=64, inner=inner)
    wide = [
        site for site in sites(model) if site.name != "lm_head" and max(site.inputs, site.rows) >= _WIDE // 2
    ]
    site = pick(draw, [site for site in wide if bool(site.experts) == moe])
    adapter = _on_experts(model) if moe else Adapter(targets=tuple(part.target for part in site.parts))
    server = serving.server_for(draw, ("triton", "csgmv", "triton_v2"))
    width = max(site.inputs, site.rows) * (model.top_k or 1)
    is_virtual = moe and server.backend != "triton_v2" and one_in(draw, 2)
    server = replace(
        server, dtype="bfloat16", max_rank=16, tokens_before=_FAR // width, virtual_experts=is_virtual
    )
    return ServingCase("layers", model, Layout(), server, (adapter,), (Batch(),), seed=space.seed(draw))


@st.composite
def far_expert_cases(draw: Draw) -> ServingCase:
    """So large a maximum rank that the last experts start past element 2**31 of their own slot."""
    hidden, inner = pick(draw, ((7168, 64), (64, 7168)))
    model = Model(SIMPLEST_MOE, (MOE,), hidden, experts=384, top_k=2, expert_inner=inner)
    server = replace(serving.server_for(draw, ("triton",)), dtype="bfloat16", max_rank=512, slots=1)
    batch = Batch((Request(0, 2),), busy_experts=(382, 383))
    return ServingCase(
        "moe-kernels", model, Layout(), server, (_on_experts(model),), (batch,), seed=space.seed(draw)
    )


def import_cases() -> st.SearchStrategy[ImportsCase]:
    """One case has them all, those that only a GPU would run too."""
    return st.just(ImportsCase())
