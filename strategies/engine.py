"""Draws servers for SGLang's whole engine. `engine_histories.py` draws what their clients do."""

from msgspec.structs import replace

from ..cases.events import attends_in_triton
from ..cases.types import Adapter, Backend, Engine, EngineCase, Layout, Model, Server
from ..models.family import DENSE, MOE
from ..models.registry import FAMILIES, SIMPLEST_DENSE, families_that
from . import adapters, serving, space
from .space import Draw, one_in, pick

WHOLE_FAMILIES = families_that(lambda family: family.whole_forward)
_DENSE_FAMILIES = [name for name in WHOLE_FAMILIES if DENSE in FAMILIES[name].layer_kinds]
MOE_FAMILIES = [name for name in WHOLE_FAMILIES if FAMILIES[name].may_have_experts]


def small_model(family: str, moe: bool, layers: int = 1) -> Model:
    """Widths are the kernels' matter, which the other chapters search. It divides among two ranks."""
    model = Model(family, (MOE if moe else DENSE,) * layers, heads=2, kv_heads=2)
    if space.current().has_a_gpu and not FAMILIES[family].latent_attention:
        # The smallest that Triton's attention takes.
        model = replace(model, hidden=64, head_size=64, inner=64, expert_inner=64)
    if moe:
        shared = model.expert_inner if FAMILIES[family].needs_shared_expert else 0
        # In half precision, a router's choice is seldom beyond doubt.
        model = replace(model, experts=2, top_k=2 if space.current().has_a_gpu else 1, shared_inner=shared)
    return model


def _adapters(draw: Draw, model: Model, count: int, max_rank: int, scope: adapters.Scope) -> list[Adapter]:
    """All of them change the keys and values, so that a prefix from another's cache shows."""
    first, *others = adapters.target_groups(model, serving.attention)
    rest = [group for group in adapters.target_groups(model, scope) if group != first]
    groups = (first, *space.some(draw, rest or others, 1, 2))
    targets = tuple(target for group in groups for target in group)
    ranks = [pick(draw, (max_rank, 1)) for _ in range(count)]
    return [Adapter(rank, rank * pick(draw, (2.0, 1.0)), targets) for rank in ranks]


def _placed(draw: Draw, drawn: list[Adapter], slots: int, host_slots: int) -> tuple[Adapter, ...]:
    """Says which are there at start-up, which are pinned, and how the others arrive."""
    at_startup = min(pick(draw, (len(drawn), len(drawn) - 1, 1, 0)), host_slots or len(drawn))
    pinned = space.some(draw, range(len(drawn)), 1, slots - 1) if slots > 1 and one_in(draw, 4) else ()
    return tuple(
        replace(
            adapter,
            at_startup=index < at_startup,
            pinned=index in pinned,
            source="tensors" if index >= at_startup and one_in(draw, 3) else "safetensors",
        )
        for index, adapter in enumerate(drawn)
    )


def scheduling(draw: Draw, slots: int) -> Engine:
    page_size = pick(draw, (1, 1, 1, 2, 4))
    chunk = pick(draw, (0, 4, 4, 8))
    host_slots = pick(draw, (0, 0, slots, slots + 1))
    overlap_loading, drainer = bool(host_slots) and one_in(draw, 3), one_in(draw, 4)
    return Engine(
        host_slots=host_slots,
        prefill_chunk=chunk,
        mixed_chunk=bool(chunk) and one_in(draw, 3),
        kv_tokens=pick(draw, (512, 512, 36, 48)),
        page_size=page_size,
        most_running=pick(draw, (0, 0, 0, 2, 3)),
        prefix_cache="none" if one_in(draw, 10) else "device",
        overlap_scheduler=one_in(draw, 2),
        overlap_loading=overlap_loading,
        copy_takes=pick(draw, (2, 0, 1)) if overlap_loading else Engine().copy_takes,
        drainer=drainer,
        drain_after=pick(draw, (0, 2, 3)) if drainer else 0,
        folder_for_each_name=one_in(draw, 2),
    )


def _as_on_a_gpu(draw: Draw, case: EngineCase) -> EngineCase:
    """Puts the case in half precision, on a backend with kernels, and as a rule with graphs."""
    settings = case.server
    if settings.backend == "torch_native":
        settings = replace(settings, backend=pick(draw, ("csgmv", "triton")))
    if settings.backend != "triton_v2":
        settings = replace(settings, dtype=pick(draw, ("bfloat16", "float16")))
    if attends_in_triton(case):
        settings = replace(settings, graph_batch=pick(draw, (4, 2, 0)), graph_tokens=pick(draw, (0, 16)))
    return replace(case, server=settings)


def server(
    draw: Draw,
    model: Model | None = None,
    backend: Backend = "torch_native",
    scope: adapters.Scope = serving.dense,
) -> EngineCase:
    """A server with no history yet, and as a rule more adapters than slots. The default backend is the fastest."""
    model = model or small_model(SIMPLEST_DENSE, moe=False)
    slots, max_rank = pick(draw, (2, 1, 2, 3)), 2
    engine = scheduling(draw, slots)
    drawn = _adapters(draw, model, pick(draw, (3, 2, 3, 4)), max_rank, scope)
    settings = Server(
        "bfloat16" if backend == "triton_v2" else "float32",
        backend,
        max_rank=max_rank,
        slots=slots,
        eviction=pick(draw, ("lru", "fifo")),
    )
    placed = _placed(draw, drawn, slots, engine.host_slots)
    case = EngineCase(
        model=model, server=settings, adapters=placed, tier="real", seed=space.seed(draw), engine=engine
    )
    return _as_on_a_gpu(draw, case) if space.current().has_a_gpu else case


def any_backend(draw: Draw) -> EngineCase:
    """A server on one rank, of any family and backend, with adapters anywhere."""
    moe = one_in(draw, 2)
    backend: Backend = pick(draw, ("triton", "csgmv", "triton_v2", "torch_native"))
    model = small_model(pick(draw, MOE_FAMILIES if moe else _DENSE_FAMILIES), moe)
    scope = serving.experts if moe else pick(draw, (serving.dense, serving.vocabulary))
    return _fewer(server(draw, model, backend, scope))


def _fewer(case: EngineCase) -> EngineCase:
    """Each adapter is served twice at the end, which takes long on interpreted kernels."""
    return replace(case, adapters=case.adapters[:2])


def with_a_full_host(draw: Draw, case: EngineCase) -> EngineCase:
    """The last adapter's load has to evict another, and one of those is pinned."""
    *held, late = case.adapters if len(case.adapters) > 2 else (*case.adapters, case.adapters[0])
    # The oldest is the one that would go, if it were not pinned.
    pinned = pick(draw, range(len(held))) if one_in(draw, 3) else 0
    held = [
        replace(adapter, at_startup=True, pinned=index == pinned, source="safetensors")
        for index, adapter in enumerate(held)
    ]
    return replace(
        case,
        adapters=(*held, replace(late, at_startup=False, pinned=False)),
        server=replace(case.server, slots=pick(draw, (2, len(held)))),
        engine=replace(case.engine, host_slots=len(held)),
    )


def all_pinned(case: EngineCase) -> EngineCase:
    """DP attention asks for this."""
    pinned = tuple(replace(adapter, pinned=True) for adapter in case.adapters)
    return replace(
        case,
        adapters=pinned,
        server=replace(case.server, slots=len(pinned) + 1),
        engine=replace(case.engine, host_slots=0, overlap_loading=False),
    )


def short_of_slots(draw: Draw) -> EngineCase:
    """Two ranks that each decide for themselves which adapters get a slot, and when."""
    in_a_pipeline = one_in(draw, 4)
    case = server(draw, small_model(SIMPLEST_DENSE, moe=False, layers=1 + in_a_pipeline))
    slots, overlap_loading = pick(draw, (2, 1, 2)), one_in(draw, 2)
    settings = Engine(
        host_slots=2 * slots if overlap_loading else 0,
        overlap_scheduler=not in_a_pipeline and one_in(draw, 2),
        overlap_loading=overlap_loading,
        copy_takes=pick(draw, (2, 0, 1)),
        copy_lag=pick(draw, (1, 0, 2)),
        drainer=not (overlap_loading and one_in(draw, 4)),
        drain_after=pick(draw, (2, 3, 0)),
        clock_gain=pick(draw, (50, 100)),
        pp=1 + in_a_pipeline,
    )
    plain = replace(case.adapters[0], pinned=False, source="safetensors", at_startup=True)
    return replace(
        case,
        layout=Layout(2 - in_a_pipeline),
        server=replace(case.server, slots=slots),
        adapters=(plain,) * (slots + 1),
        engine=settings,
    )


def two_ranks(draw: Draw) -> EngineCase:
    way = pick(draw, ("tp", "pp", "ep", "dp"))
    if way == "tp":
        return replace(server(draw), layout=Layout(2))
    if way == "pp":
        case = server(draw, small_model(SIMPLEST_DENSE, moe=False, layers=2))
        return replace(case, engine=replace(case.engine, pp=2, overlap_scheduler=False, mixed_chunk=False))
    case = _fewer(server(draw, small_model(pick(draw, MOE_FAMILIES), moe=True), "triton", serving.experts))
    if way == "ep":
        return replace(case, layout=Layout(2, 2))
    no_prefill_graph = replace(case.server, graph_tokens=0)
    return all_pinned(replace(case, layout=Layout(2, pick(draw, (1, 2)), 2), server=no_prefill_graph))
