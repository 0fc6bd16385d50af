"""Relatives of a case with one size changed, for a search that has found a case worth staying near."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from . import limits
from .checks import kinds
from .smaller import Path, fitted, with_value
from .types import ArchitectureCase, Batch, Case, EngineCase, Generate, Request, ServingCase
from .validity import problem

# The numbers of a case that are sizes, and the lists whose length is one.
_SIZES = {
    *("hidden", "heads", "kv_heads", "head_size", "inner", "vocab", "q_latent", "kv_latent"),
    *("experts", "top_k", "expert_inner", "shared_inner", "tp", "ep"),
    *("max_rank", "slots", "host_slots", "rank", "tokens", "new_tokens", "samples", "foreign"),
    *("chunk", "graph_batch", "graph_tokens", "graph_padding", "logit_chunk", "buffer"),
}
_WIDTHS = {"hidden", "head_size", "q_latent", "kv_latent"}
_LISTS = {"requests", "prompts", "segments", "layers", "slot_ranks"}
# A case at its limits takes half a minute and gigabytes.
_SHARE_OF_LARGE_LIMITS, _LARGE = 1 / 8, 1 << 18
_LARGEST = 1 << 20


class Axis(NamedTuple):
    name: str
    size: int
    resized: Callable[[int], Case]


def _repeated(items: Sequence[Any], count: int) -> tuple[Any, ...]:
    return tuple(items[position % len(items)] for position in range(min(count, 1 << 12)))


def _plain_axes(case: Case, value: Any, path: Path) -> Iterator[Axis]:
    name = str(path[-1]) if path else ""
    if isinstance(value, msgspec.Struct):
        for field in value.__struct_fields__:
            yield from _plain_axes(case, getattr(value, field), (*path, field))
    elif isinstance(value, tuple):
        if name in _LISTS and value:
            yield Axis(name, len(value), lambda count: with_value(case, path, _repeated(value, count)))
        for position, item in enumerate(value[:4]):
            yield from _plain_axes(case, item, (*path, position))
    elif name in _SIZES and value:
        yield Axis(name, value, functools.partial(with_value, case, path))


def _with_total(case: ServingCase, step: int, batch: Batch, total: int) -> Case:
    first, *others = batch.requests
    if batch.mode == "prefill":
        requests = (replace(first, tokens=max(1, first.tokens + total - batch.tokens)), *others)
    else:
        requests = _repeated(batch.requests, max(1, total // first.tokens))
    resized: Case = with_value(case, ("steps", step, "requests"), requests)
    return resized


def _with_adapters(case: ServingCase, count: int) -> Case:
    """Every batch then has all the new ones."""
    new = range(len(case.adapters), min(count, 64))
    adapters = (
        *case.adapters,
        *(replace(one, at_startup=True) for one in _repeated(case.adapters, len(new))),
    )

    def joined(step: Any) -> Any:
        if isinstance(step, Generate):
            return replace(step, prompts=(*step.prompts, *(replace(step.prompts[0], adapter=i) for i in new)))
        if isinstance(step, Batch):
            like: Request = step.requests[0]
            return replace(step, requests=(*step.requests, *(replace(like, adapter=i) for i in new)))
        return step

    server = replace(case.server, slots=case.server.slots + len(new))
    return replace(case, adapters=adapters, server=server, steps=tuple(map(joined, case.steps)))


def axes(case: Case) -> list[Axis]:
    if isinstance(case, ArchitectureCase):
        return []
    found = list(_plain_axes(case, case, ()))
    if isinstance(case, ServingCase):
        found.append(Axis("adapters", len(case.adapters), functools.partial(_with_adapters, case)))
        for step, batch in enumerate(case.steps):
            if isinstance(batch, Batch):
                found.append(Axis("batch", batch.tokens, functools.partial(_with_total, case, step, batch)))
    return found


def _with_room(case: ServingCase, before: ServingCase) -> ServingCase:
    """Raises the server's limits to what the case now asks for."""
    server = case.server
    if case.adapters != before.adapters:
        server = replace(server, max_rank=max(server.max_rank, *(adapter.rank for adapter in case.adapters)))
    for batch, old in zip(case.batches, before.batches, strict=True):
        if batch != old and before.graph_size(old):
            name, size = (
                ("graph_tokens", batch.tokens)
                if batch.mode == "prefill"
                else ("graph_batch", len(batch.requests))
            )
            server = replace(server, **{name: max(getattr(server, name), size)})
    if isinstance(case, EngineCase) and case.steps != before.steps:
        calls = [call for call in set(case.steps).difference(before.steps) if isinstance(call, Generate)]
        needed = max(
            (prompt.tokens + call.new_tokens + 8 for call in calls for prompt in call.prompts), default=0
        )
        if needed > case.engine.context:
            room = replace(case.engine, context=needed, kv_tokens=max(case.engine.kv_tokens, 2 * needed))
            case = replace(case, engine=room)
    return fitted(replace(case, server=server))


def _has_whole_vectors(case: ServingCase) -> bool:
    """CUDA's activation kernels take 8 values at a time of a rank's share of an MLP, with LoRA or without."""
    model, layout = case.model, case.layout
    shares = {"dense": model.inner / layout.tp, "moe": model.expert_inner / layout.moe_tp}
    used = (shares.get(layer.ffn, 0) for layer in model.layers)
    return all(share % 8 == 0 for share in (*used, model.shared_inner / layout.tp))


def _is_fit(case: Case, device: str) -> bool:
    try:
        # Only reading a case checks the range of each field.
        msgspec.convert(msgspec.to_builtins(case), Case)
    except msgspec.ValidationError:
        return False
    if problem(case) or limits.excess(case, device):
        return False
    if device == "cuda" and isinstance(case, ServingCase) and not _has_whole_vectors(case):
        return False
    sizes = kinds()[case.check].sizes(case, device)
    return all(one.limit < _LARGE or one.amount <= one.limit * _SHARE_OF_LARGE_LIMITS for one in sizes)


def resized(case: Case, axis: Axis, size: int, device: str) -> Case | None:
    """Widths and heads have to divide, so the size may be rounded, away from the one that it has."""
    finest = 8 if axis.name in _WIDTHS else 1
    for multiple in (finest, 8, axis.size, 128) if 0 < size <= _LARGEST else ():
        rounded = -(-size // multiple) * multiple if size > axis.size else max(1, size // multiple) * multiple
        varied = axis.resized(rounded)
        if isinstance(varied, ServingCase) and isinstance(case, ServingCase):
            varied = _with_room(varied, case)
        if varied != case and _is_fit(varied, device):
            return varied
    return None


def reseeded(case: Case, draw: random.Random) -> Case:
    return replace(case, seed=draw.randrange(1 << 16)) if hasattr(case, "seed") else case


def with_switches(case: Case, names: Sequence[str]) -> Case:
    if not isinstance(case, ServingCase):
        return case
    return replace(case, server=replace(case.server, switches=tuple(names)))


def switches_of(case: Case) -> tuple[str, ...]:
    return case.server.switches if isinstance(case, ServingCase) else ()
