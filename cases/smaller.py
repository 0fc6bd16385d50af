"""Simpler relatives of a case, boldest first.

Hypothesis shrinks the draws behind a case, at hundreds of runs a finding, and only while it is generating.
Working on the case itself takes tens of runs, and serves a saved or a hand-written case too.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from ..models.family import MOE
from ..models.projections import site_of
from ..models.registry import FAMILIES, SIMPLEST_DENSE, SIMPLEST_MOE, family_of, sites
from . import launch_controls
from .sites import targeted_sites
from .types import (
    Adapter,
    ArchitectureCase,
    Batch,
    Case,
    Compilation,
    Engine,
    EngineCase,
    Generate,
    Layout,
    Load,
    Model,
    Server,
    ServerCase,
    ServingCase,
)
from .validity import problem

Path = tuple[str | int, ...]
Edit = tuple[Path, Any]
S = TypeVar("S", bound=ServingCase)

_COARSE_SIZES = (0, 1, 2, 3, 4, 8, 16, 32, 64, 128, 256)
_fields = functools.cache(msgspec.structs.fields)


def with_value(value: Any, path: Path, new: Any) -> Any:
    if not path:
        return new
    head, rest = path[0], path[1:]
    if isinstance(head, int):
        return (*value[:head], with_value(value[head], rest, new), *value[head + 1 :])
    return replace(value, **{head: with_value(getattr(value, head), rest, new)})


def _edits(value: Any, path: Path, default: Any) -> Iterator[Edit]:
    if isinstance(value, Compilation):
        return
    if isinstance(value, msgspec.Struct):
        for field in _fields(type(value)):
            yield from _edits(getattr(value, field.name), (*path, field.name), field.default)
    elif isinstance(value, tuple):
        if path[-1] == "shape" or (path[-1] == "slot_ranks" and len(value) < 2):
            return
        if path[-1] in ("renames", "listed_targets"):
            # Half of such a list would be another fault, of our own making.
            if value:
                yield path, ()
            return
        if default == () and value:
            yield path, ()
        if len(value) > 2:
            yield from ((path, part) for part in (value[:1], value[-1:], value[: len(value) // 2]))
        for position in reversed(range(len(value))):
            yield path, value[:position] + value[position + 1 :]
        for position, item in enumerate(value):
            if isinstance(item, msgspec.Struct):
                yield from _edits(item, (*path, position), msgspec.NODEFAULT)
    elif type(value) is int and type(default) is int:
        if value != default:
            yield path, default
            if path[-1] not in ("seed", "key_order", "order"):
                yield from (
                    (path, size) for size in (*_COARSE_SIZES, value - 8, value - 1) if default < size < value
                )
            elif value > 1:
                yield path, 1
    elif default is not msgspec.NODEFAULT and value != default:
        yield path, default


def _without_adapter(case: S, gone: int) -> S:
    def moved(holder: Any, *fields: str) -> Any:
        indices = {name: index for name in fields if (index := getattr(holder, name, None)) is not None}
        return replace(holder, **{name: index - (index > gone) for name, index in indices.items()})

    steps: list[Any] = []
    for step in case.steps:
        if isinstance(step, Batch | Generate):
            field = "requests" if isinstance(step, Batch) else "prompts"
            kept = tuple(
                moved(one, "adapter", "key_of") for one in getattr(step, field) if one.adapter != gone
            )
            steps += [replace(step, **{field: kept})] if kept else []
        elif gone not in (getattr(step, "adapter", None), getattr(step, "name_of", None)):
            steps.append(moved(step, "adapter", "name_of"))
    return replace(case, adapters=case.adapters[:gone] + case.adapters[gone + 1 :], steps=tuple(steps))


def fitted(case: ServingCase) -> ServingCase:
    """Drops whatever refers to a part of the model or the layout that is gone."""
    model, layout = case.model, case.layout
    if not any(layer.ffn == "moe" for layer in model.layers):
        model, layout = replace(model, experts=0, top_k=0, shared_inner=0), replace(layout, ep=1)
    model = replace(model, top_k=min(model.top_k, model.experts), kv_heads=min(model.kv_heads, model.heads))
    if family_of(model).needs_shared_expert and model.experts and model.shared_inner % model.expert_inner:
        model = replace(model, shared_inner=model.expert_inner)
    if model.inner % layout.tp:
        model = replace(model, inner=layout.tp)
    ranks = tuple(rank for rank in layout.sampled_ranks if rank < layout.tp)
    layout = Layout(layout.tp, min(layout.ep, layout.tp), min(layout.dp, layout.tp), ranks)
    present = {part.target for site in sites(model) for part in site.parts}
    adapters, on_experts = [], False
    for adapter in case.adapters:
        targets = tuple(target for target in adapter.targets if target in present)
        if not any(target.startswith("experts.") for target in targets):
            plain = {"shared_outer": False, "outer_as_expert_0": False, "flat_shared": False}
            adapter = replace(adapter, expert_format="numbered", experts=(), **plain)
        on_experts |= any(target.startswith("experts.") for target in targets)
        patterns = {
            name: tuple(entry for entry in getattr(adapter, name) if entry.target in targets)
            for name in ("rank_pattern", "alpha_pattern")
        }
        adapters.append(
            replace(adapter, **patterns, targets=targets, rank=min(adapter.rank, case.server.max_rank))
        )

    def placed(batch: Batch) -> Batch:
        requests = tuple(replace(r, dp_rank=min(r.dp_rank, layout.dp - 1)) for r in batch.requests)
        busy = batch.busy_experts if max(batch.busy_experts, default=0) < model.experts else ()
        return replace(batch, requests=requests, busy_experts=busy)

    steps = tuple(placed(step) if isinstance(step, Batch) else step for step in case.steps)
    server = (
        case.server if on_experts else replace(case.server, virtual_experts=False, declare_shared_outer=False)
    )
    return replace(case, model=model, layout=layout, server=server, adapters=tuple(adapters), steps=steps)


def _on_few_ranks(case: ServingCase) -> Iterator[ServingCase]:
    """Heads, widths and ranks must divide each other, so none of them can shrink alone."""
    layout = case.layout
    for tp in range(2, min(layout.tp, 4) + 1):
        few = Layout(tp, tp if layout.ep > 1 else 1, tp if layout.dp > 1 else 1)
        dense = Model(hidden=math.lcm(16, tp), heads=tp, inner=math.lcm(16, tp), vocab=math.lcm(64, tp))
        if (tp, dense.family) != (layout.tp, case.model.family):
            yield replace(case, layout=Layout(tp), model=dense)
        if case.model.experts and tp < layout.tp:
            moe = replace(
                dense, family=SIMPLEST_MOE, layers=(MOE,), experts=tp, top_k=1, expert_inner=dense.inner
            )
            yield replace(case, layout=few, model=moe)


def _leaps(case: ServingCase) -> Iterator[ServingCase]:
    """Changes that only work together."""
    model, server = case.model, case.server
    yield replace(case, layout=Layout())
    yield from _on_few_ranks(case)
    for index in range(len(case.adapters)):
        yield _without_adapter(case, index)
    for index, step in enumerate(case.steps):
        if isinstance(step, Load) and not step.flaw:
            early = with_value(case, ("adapters", step.adapter, "at_startup"), True)
            yield replace(early, steps=case.steps[:index] + case.steps[index + 1 :])
        if isinstance(step, Batch):
            for adapter in dict.fromkeys(request.adapter for request in step.requests):
                if step != (single := case.kind.simplest_batch(adapter)):
                    yield with_value(case, ("steps", index), single)
    yield replace(case, server=Server(max_rank=server.max_rank, slots=server.slots), seed=0, tier="exact")
    counts = {name: getattr(model, name) for name in ("family", "layers", "experts", "top_k")}
    yield replace(case, model=Model(**counts, shared_inner=min(model.shared_inner, 16)))
    for family in (SIMPLEST_DENSE, SIMPLEST_MOE):
        if family == model.family:
            break
        plainer = replace(
            model, family=family, layers=FAMILIES[family].layer_kinds, shared_inner=0, output_gate=False
        )
        yield replace(case, model=plainer)
    groups = dict.fromkeys("experts." if site.experts else site.name for site in targeted_sites(case))
    for group in groups if len(groups) > 1 else ():
        kept = {part.target for site in sites(model) if site.name.startswith(group) for part in site.parts}
        alike = [tuple(name for name in adapter.targets if name in kept) for adapter in case.adapters]
        yield replace(
            case, adapters=tuple(replace(a, targets=t) for a, t in zip(case.adapters, alike, strict=True))
        )


def _engine_leaps(case: EngineCase) -> Iterator[tuple[object, EngineCase]]:
    """A run takes a second, so the history goes first, in halves, and whole groups of settings after it."""
    steps, size = case.steps, len(case.steps)
    while size:
        for start in reversed(range(0, len(steps), size)):
            yield steps[start : start + size], replace(case, steps=steps[:start] + steps[start + size :])
        size //= 2
    yield "engine", replace(case, engine=Engine())
    yield "layout", replace(case, layout=Layout())
    yield "model", replace(case, model=Model())
    for index in reversed(range(len(case.adapters))):
        yield ("adapter", index, len(case.adapters)), _without_adapter(case, index)
    plain = Adapter(targets=("q_proj", "k_proj", "v_proj"))
    yield (
        "adapters",
        replace(case, adapters=tuple(replace(plain, at_startup=a.at_startup) for a in case.adapters)),
    )


def _single_sites(case: ServerCase) -> Iterator[tuple[object, ServerCase]]:
    """Halves first, since a fault may be in any of many sites. A site's projections may show it only together."""
    every = list(dict.fromkeys(map(site_of, case.modules)))
    for kept in (every[: len(every) // 2], every[len(every) // 2 :], *([site] for site in every)):
        yield (
            tuple(kept),
            replace(case, modules=tuple(path for path in case.modules if site_of(path) in kept)),
        )


def _candidates(case: Case) -> Iterator[tuple[object, Case]]:
    if isinstance(case, ArchitectureCase):
        yield from launch_controls.simpler(case)
        return
    if isinstance(case, ServerCase):
        yield from _single_sites(case)
    elif isinstance(case, EngineCase):
        yield from ((edit, fitted(leap)) for edit, leap in _engine_leaps(case))
    elif isinstance(case, ServingCase):
        for position, leap in enumerate(_leaps(case)):
            yield (position, case), fitted(leap)
    for path, new in _edits(case, (), msgspec.NODEFAULT):
        edited = with_value(case, path, new)
        yield (path, new), fitted(edited) if isinstance(edited, ServingCase) else edited


def relatives(case: Case) -> Iterator[Case]:
    """The valid ones that are one edit away."""
    return (
        one for one in dict.fromkeys(one for _, one in _candidates(case)) if one != case and not problem(one)
    )


def reduce(
    case: Case,
    still_fails: Callable[[Case], bool],
    budget: int,
    worth_trying: Callable[[Case], bool] = lambda _: True,
) -> Case:
    """The simplest valid relative that still fails, in at most `budget` calls of `still_fails`."""
    tried = {case}
    # An edit that was turned down rarely works later, so it waits until nothing else is left.
    turned_down: set[object] = set()
    improved = False
    while budget:
        fresh = (
            (e, c) for e, c in _candidates(case) if e not in turned_down and c not in tried and not problem(c)
        )
        for edit, candidate in fresh:
            tried.add(candidate)
            if not worth_trying(candidate):
                continue
            budget -= 1
            if still_fails(candidate):
                case, improved = candidate, True
                break
            turned_down.add(edit)
            if not budget:
                break
        else:
            if not improved:
                break
            improved = False
            turned_down.clear()
    return case
