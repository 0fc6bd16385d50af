"""The steps that every strategy for serving cases shares: a model, a server, adapters, and batches for them."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from ..cases.history import History
from ..cases.types import (
    Adapter,
    Backend,
    Batch,
    Layout,
    Load,
    Mode,
    Model,
    Request,
    Server,
    ServingCase,
    Step,
)
from ..models.registry import family_of
from ..models.sites import Site
from . import adapters, batches, models, space
from .adapters import Scope
from .space import Draw, one_in, pick, some

BACKENDS: tuple[Backend, ...] = ("triton", "csgmv", "triton", "csgmv", "torch_native")


def anywhere(site: Site) -> bool:
    return True


def attention(site: Site) -> bool:
    return site.group == "attention"


def experts(site: Site) -> bool:
    return bool(site.experts)


def dense(site: Site) -> bool:
    return not site.experts and site.layer is not None


def vocabulary(site: Site) -> bool:
    return site.layer is None


def latent_keys_and_values(site: Site) -> bool:
    return site.name == "kv_b_proj"


def in_decoder(site: Site) -> bool:
    return site.layer is not None


def large_sizes(
    draw: Draw, among: Sequence[str] = ("hidden", "inner", "rank", "tokens", "experts")
) -> set[str]:
    return {pick(draw, among) for _ in range(pick(draw, (0, 1, 1, 2)))}


def model_for(
    draw: Draw, families: Sequence[str], layout: Layout, moe: bool, large: Collection[str] = ()
) -> Model:
    family = pick(draw, families)
    layers = models.layers(draw, family, moe or layout.ep > 1, most=1 if large else 2)
    return models.model(draw, family, layers, layout, large)


def server_for(draw: Draw, backends: Sequence[Backend], large: Collection[str] = ()) -> Server:
    values, backend = space.current(), pick(draw, backends)
    return Server(
        dtype="bfloat16" if backend == "triton_v2" else pick(draw, values.dtypes),
        backend=backend,
        chunk=pick(draw, values.chunks) if backend == "csgmv" else 16,
        max_rank=pick(draw, values.large_max_ranks if "rank" in large else values.max_ranks),
        tiles_of=pick(draw, values.tiles_of),
        # An ordinary adapter has nothing for it to refuse.
        strict_loading=one_in(draw, 4),
    )


def with_adapters(
    draw: Draw, check: str, model: Model, layout: Layout, server: Server, scope: Scope, most_sites: int = 3
) -> ServingCase:
    """A case with ordinary adapters, all loaded at start-up, and no steps yet."""
    groups = adapters.target_groups(model, scope)
    groups = list(
        some(draw, groups, (most_sites + 1) // 2, most_sites) if len(groups) > most_sites else groups
    )
    kind = ServingCase(check).kind
    tiers = kind.tiers(model, adapts_experts=any(group[0].startswith("experts.") for group in groups))
    tier = tiers[1] if len(tiers) > 1 and one_in(draw, 3) else tiers[0]
    if "routed_scale" in kind.options and model.experts and (usual := family_of(model).routed_scale):
        # A power of two rounds nothing.
        model = replace(model, routed_scale=2.0 if tier == "exact" else usual)
    outer = bool(model.experts) and one_in(draw, 3)
    count = pick(draw, (1, 2, 2, 3))
    drawn = tuple(
        adapters.ordinary(draw, model, groups, server.max_rank, outer, tier == "exact") for _ in range(count)
    )
    on_experts = any(map(adapters.on_experts, drawn))
    server = replace(
        server,
        slots=count + pick(draw, (1, 1, 0, 2)),
        # Nobody serves float32, and the virtual-experts kernels are written for half precision.
        virtual_experts=on_experts
        and server.backend != "triton_v2"
        and one_in(draw, 16 if server.dtype == "float32" else 2),
        declare_shared_outer=on_experts and outer and one_in(draw, 2),
    )
    return ServingCase(check, model, layout, server, drawn, (), tier, space.seed(draw))


def with_last_adapter(case: ServingCase, adapter: Adapter) -> ServingCase:
    changed = (*case.adapters[:-1], adapter)
    declared = case.server.declare_shared_outer and any(map(adapters.on_experts, changed))
    return replace(case, adapters=changed, server=replace(case.server, declare_shared_outer=declared))


def with_outer_as_expert_0(case: ServingCase) -> ServingCase:
    """Nothing in such a file says that it is shared-outer, so this changes only a server that declares it."""
    first = case.adapters[0]
    if not (case.server.declare_shared_outer and first.shared_outer):
        return case
    first = replace(first, expert_format="numbered", outer_as_expert_0=True)
    return replace(case, adapters=(first, *case.adapters[1:]))


def all_pinned(case: ServingCase) -> ServingCase:
    """DP attention asks for this."""
    pinned = tuple(replace(adapter, pinned=True) for adapter in case.adapters)
    return replace(
        case, adapters=pinned, server=replace(case.server, slots=max(case.server.slots, len(pinned) + 1))
    )


def loaded_late(case: ServingCase, indices: Collection[int]) -> ServingCase:
    changed = tuple(replace(a, at_startup=False) if i in indices else a for i, a in enumerate(case.adapters))
    return replace(case, adapters=changed, steps=(*(Load(index) for index in sorted(indices)), *case.steps))


def history_of(case: ServingCase) -> History:
    history = History(case.server.slots, case.adapters)
    for step in case.steps:
        history.apply(step)
    return history


def with_batches(
    draw: Draw, case: ServingCase, large: Collection[str] = (), graphs: bool = False
) -> ServingCase:
    later: Mode = pick(draw, ("decode", "decode", "verify"))
    crowded = graphs and one_in(draw, 3)
    if crowded:
        case = replace(case, server=replace(case.server, slots=len(case.adapters)))
    drafts, history = pick(draw, (2, 3, 5)), history_of(case)
    modes: tuple[Mode, ...] = (later, later, "prefill") if graphs else ("prefill", "prefill", later)
    count = pick(draw, (2, 3) if graphs else (1,) if large else (1, 1, 2))
    drawn: list[Batch] = [
        batches.batch(draw, case.model, history, pick(draw, modes), large, drafts) for _ in range(count)
    ]
    if crowded:
        # This evicts the base model. Unused segments name slot 0, which from here on may hold an adapter.
        everyone = [Request(index, drawn[0].requests[0].tokens or 1) for index in history.loaded]
        drawn[0] = replace(drawn[0], requests=(*everyone, *everyone[:1]))
    server = case.server
    if graphs:
        drawn = [replace(batch, graph_padding=pick(draw, (0, 1, 3))) for batch in drawn]
        widest = max((len(batch.requests) for batch in drawn if batch.mode != "prefill"), default=0)
        longest = max((batch.tokens for batch in drawn if batch.mode == "prefill"), default=0)
        prefill_graph = longest and server.backend != "torch_native" and one_in(draw, 2)
        server = replace(
            server,
            graph_batch=max(1, widest + pick(draw, (1, 4, 0))),
            graph_surplus=pick(draw, (0, 2)),
            graph_tokens=longest + pick(draw, (3, 0)) if prefill_graph else 0,
        )
    steps: tuple[Step, ...] = (*case.steps, *drawn)
    return replace(case, server=server, steps=steps)
