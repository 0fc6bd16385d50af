"""Small cases whose adapter lies past element 2**31 of a buffer."""

from msgspec.structs import replace

from ..models.family import DENSE, MOE
from ..models.registry import SIMPLEST_DENSE, SIMPLEST_MOE, sites
from ..models.sites import Site
from .types import Adapter, Batch, Layout, Load, Model, Server, ServingCase

FAR = 1 << 31
# The hidden size and the inner one. With either, another side of each site's adapter is the larger.
WIDTHS = ((2048, 64), (64, 2048))


def model_with(hidden: int, inner: int, moe: bool, virtual: bool) -> Model:
    if moe:
        return Model(SIMPLEST_MOE, (MOE,), hidden, experts=16 if virtual else 2, top_k=1, expert_inner=inner)
    return Model(SIMPLEST_DENSE, (DENSE,), hidden, head_size=inner, inner=inner, vocab=inner)


def widths_of(site: Site) -> dict[str, int]:
    return {"A": len(site.parts) * site.inputs, "B": site.rows}


def case_on(model: Model, site: Site, server: Server) -> ServingCase:
    # The classic kernels launch a program for each slot, expert and tile. A large rank needs fewer of them.
    rank = 1024 if site.experts and not server.virtual_experts else 256
    slot = max(widths_of(site).values()) * rank * (site.experts or 1)
    server = replace(server, dtype="float16", max_rank=rank, slots_before=min(FAR // slot + 1, 1 << 13))
    adapted = [other for other in sites(model) if other.experts] if site.experts else [site]
    adapter = Adapter(
        targets=tuple(part.target for one in adapted for part in one.parts),
        expert_format="packed" if site.experts else "numbered",
        at_startup=False,
    )
    check = "moe-kernels" if site.experts else "layers"
    return ServingCase(check, model, Layout(), server, (adapter,), (Load(0), Batch()))
