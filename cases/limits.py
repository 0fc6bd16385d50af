"""How large a case may be. Past a limit, it would take more memory or time than a laptop has.

A case file past a limit still opens. It is only not run.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..models.registry import sites
from ..models.sites import Part, Site
from . import files, launches
from .checks import Size, kinds
from .inputs import BadInput
from .sites import adapts, targeted_sites
from .types import (
    Adapter,
    ArchitectureCase,
    Batch,
    Case,
    EngineCase,
    EveryRoute,
    Generate,
    Load,
    ServingCase,
    Update,
)
from .weights import rank_of, scale_of

# In place of a device.
ON_A_SERVER = "server"
# The side of the smallest tile that a kernel's program takes.
_TILE = 16
_SCALE_EXPONENTS = {"float16": (-20, 12), "bfloat16": (-100, 20), "float32": (-100, 20)}


def _pool_values(case: ServingCase, site: Site) -> int:
    """The size of one slot at LoRA rank 1, on all ranks that run at once. Each holds one side whole."""
    a, b = len(site.parts) * site.inputs, site.rows
    copies = (case.layout.moe_tp if site.experts else case.layout.tp) if case.live else 1
    return (site.experts or 1) * (a * copies + b if site.split == "outputs" else a + b * copies)


def has_a_far_expert(case: ServingCase) -> bool:
    """Whether one slot of the experts' buffers goes on past element 2**31."""
    sides = (max(len(s.parts) * s.inputs, s.rows) * s.experts for s in targeted_sites(case) if s.experts)
    return not case.kind.allocates_only and case.max_rank * max(sides, default=0) > 1 << 31


def _adapter_values(case: ServingCase, adapter: Adapter) -> int:
    adapted = [
        (site, part) for site in sites(case.model) for part in site.parts if adapts(adapter, site, part)
    ]
    strays = sum(stray.shape[0] * stray.shape[-1] for stray in adapter.strays if stray.shape)
    return strays + sum(
        (site.experts or 1) * rank_of(adapter, part) * (site.inputs + part.rows) for site, part in adapted
    )


def _rows(case: ServingCase, batch: Batch) -> int:
    in_graph = case.graph_size(batch) or 0
    return max(batch.tokens, in_graph * (1 if batch.mode == "prefill" else batch.requests[0].tokens))


def _tiles(case: ServingCase, batch: Batch, site: Site) -> int:
    """About how many steps the kernels take. They give every request the room of the longest."""
    rows, longest = _rows(case, batch), max(request.tokens for request in batch.requests)
    segments = max(len(batch.requests), 0 if batch.mode == "prefill" else rows // longest)
    blocks = segments * math.ceil(longest / _TILE)
    if site.experts:
        routes = rows * (case.model.top_k + 1)
        blocks = math.ceil(routes / _TILE) + min(routes, site.experts)
        blocks *= 1 if case.server.virtual_experts else case.server.slots
    return blocks * math.ceil(case.max_rank / _TILE) * (math.ceil((site.inputs + site.rows) / _TILE) + 8)


def _batch_sizes(case: ServingCase, device: str, whole_model: bool) -> Iterator[Size]:
    server, model = case.server, case.model
    yield Size("requests", sum(len(batch.requests) for batch in case.batches), 1 << 12)
    yield Size("requests in its decode graph", server.graph_batch + server.graph_surplus, 1 << 12)
    yield Size("tokens in its prefill graph", server.graph_tokens, 1 << 16)
    run = sites(model) if whole_model else targeted_sites(case)
    widths = sum((model.top_k + 1 if site.experts else 1) * (site.inputs + site.rows) for site in run)
    rows = sum(_rows(case, batch) for batch in case.batches)
    yield Size("activation values", rows * (widths + model.experts), 1 << (26 if device == "cpu" else 27))
    widest = max(
        ((model.top_k if site.experts else 1) * max(site.inputs, site.rows) for site in run), default=0
    )
    yield Size("values of a layer for tokens_before", server.tokens_before * widest, 1 << 32)
    if whole_model:
        yield Size("tokens through a whole model, times its layers", rows * len(model.layers), 1 << 9)
    if device == "cpu":
        tiles = sum(_tiles(case, batch, site) for batch in case.batches for site in targeted_sites(case))
        yield Size("kernel tiles to interpret", tiles * case.layout.tp, 1 << 20)


def serving_sizes(case: ServingCase, device: str, whole_model: bool) -> Iterator[Size]:
    """With `whole_model`, tokens go through every site, and not only through the adapted ones."""
    model, ranks = case.model, len(case.layout.ranks)
    yield Size("layers, over all ranks", len(model.layers) * ranks, 1 << 10)
    loaded = [adapter for adapter in case.adapters if adapter.at_startup]
    loaded += [case.adapters[step.adapter] for step in case.steps if isinstance(step, Load)]
    values = sum(_adapter_values(case, adapter) for adapter in loaded)
    yield Size("adapter values, over all ranks and loads", values * ranks, 1 << 27)
    if case.kind.allocates_only and not loaded:
        return
    updates = sum(isinstance(step, Update) for step in case.steps)
    matrices = sum(len(site.parts) * (site.experts or 1) for site in sites(model))
    yield Size("matrices, over all ranks and loads", matrices * (1 + updates + len(loaded)) * ranks, 1 << 18)
    if case.live:
        weights = sum(site.rows * site.inputs * (site.experts or 1) for site in sites(model))
        yield Size("base weights, over all ranks and updates", weights * ranks * (1 + updates), 1 << 26)
        # SGLang's loaders look each matrix up in a list of all the experts.
        yield Size("matrices, times the experts of a layer", matrices * model.experts, 1 << 24)
    pooled = sites(model) if case.server.targets == "all" else targeted_sites(case)
    one_slot = case.max_rank * sum(_pool_values(case, site) for site in pooled)
    needs_a_gpu = has_a_far_expert(case)
    yield Size("pool values", case.server.slots * one_slot, 1 << (34 if needs_a_gpu else 30))
    yield from _batch_sizes(case, device, whole_model)


def engine_sizes(case: EngineCase) -> Iterator[Size]:
    requests = [event for event in case.steps if isinstance(event, Generate)]
    lengths = [p.tokens + r.new_tokens for r in requests for p in r.prompts for _ in range(r.samples)]
    yield Size("calls to an engine", len(case.steps), 1 << 7)
    yield Size("tokens through an engine, times its layers", sum(lengths) * len(case.model.layers), 1 << 12)
    yield Size(
        "tokens for an engine to generate",
        sum(r.new_tokens * r.samples * len(r.prompts) for r in requests),
        1 << 10,
    )
    yield Size("calls to every route", sum(isinstance(event, EveryRoute) for event in case.steps), 16)
    yield Size("ranks of an engine", case.layout.tp * case.engine.pp, 8)


def _scale_out_of_range(case: ServingCase) -> str | None:
    """B makes up for the scale, so that every adapter has an effect. The dtype must have room for that."""
    for adapter in () if case.kind.allocates_only else case.adapters:
        for target in adapter.targets:
            lowest, highest = _SCALE_EXPONENTS[case.server.dtype]
            if (target, case.server.dtype) == ("kv_b_proj", "float16"):
                # Once it is absorbed, its B comes first, and a whole head is summed before any scaling.
                lowest = -10
            if not 2.0**lowest <= (scale := scale_of(adapter, Part(target, 0))) <= 2.0**highest:
                limit = f"2**{lowest} to 2**{highest}"
                return f"an adapter's scale is {scale:.3g}, and in {case.server.dtype} the limits are {limit}"
    return None


def excess(case: Case, device: str = "cpu") -> str | None:
    if device == ON_A_SERVER and not case.kind.needs_a_server:
        return "only a case that `run --server` has saved runs on a server"
    if device != ON_A_SERVER and case.kind.needs_a_server:
        return "it needs a running server: `lora-conformance replay CASE.json --server URL`"
    for size in kinds()[case.check].sizes(case, device):
        if size.amount > size.limit:
            return f"it has {size.amount:,} {size.what}, and the limit is {size.limit:,}"
    return _scale_out_of_range(case) if isinstance(case, ServingCase) else None


def is_large(case: Case) -> bool:
    """Whether it may take a gigabyte or more of a GPU."""
    return any(size.amount > 1 << 28 for size in kinds()[case.check].sizes(case, "cuda"))


def load_runnable(path: Path, device: str = "cpu") -> Case:
    case = files.load(path)
    if reason := excess(case, device):
        raise BadInput(f"the case in {path} cannot be run: {reason}")
    return case


def ranks_of(case: Case) -> Sequence[int]:
    if isinstance(case, ArchitectureCase):
        return range(launches.ranks(case))
    if isinstance(case, EngineCase):
        return range(case.layout.tp * case.engine.pp)
    return case.layout.ranks if isinstance(case, ServingCase) else (0,)
