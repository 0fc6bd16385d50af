"""A case in plain terms."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import fields

from .adapter_files import adapter_name
from .types import AlignmentCase, Batch, Case, Load, MappingCase, Request, ServingCase, Step, Unload

_MOST_LISTED = 8


def whose(adapter: int | None) -> str:
    return "base model" if adapter is None or adapter < 0 else f"adapter {adapter_name(adapter)}"


def _listed(items: list[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _text(value: Any) -> str:
    if isinstance(value, msgspec.Struct):
        return "/".join(_text(part) for part in msgspec.structs.astuple(value))
    return _listed([_text(item) for item in value], ",") if isinstance(value, tuple) else str(value)


def _settings(struct: msgspec.Struct, always: tuple[str, ...] = (), never: tuple[str, ...] = ()) -> str:
    shown = [
        field.name if value is True else f"{field.name}={_text(value)}"
        for field in fields(struct)
        if ((value := getattr(struct, field.name)) != field.default or field.name in always)
        and field.name not in never
    ]
    return " ".join(shown)


def _request(request: Request, dp: int) -> str:
    place = f" on DP rank {request.dp_rank}" if dp > 1 else ""
    return f"{request.tokens} token{'s' * (request.tokens != 1)} of {whose(request.adapter)}{place}"


def _step(step: Step, dp: int) -> str:
    if isinstance(step, Batch):
        requests = _listed([_request(request, dp) for request in step.requests])
        return f"{step.mode} {requests} {_settings(step, never=('requests', 'mode'))}"
    if isinstance(step, Load | Unload):
        return f"{type(step).__name__.lower()} {whose(step.adapter)} {_settings(step, never=('adapter',))}"
    return f"update the base weights {_settings(step, ('chunks',))}"


def _serving(case: ServingCase) -> Iterator[str]:
    counts = ("heads", "kv_heads", *(("experts", "top_k") if case.model.experts else ()))
    yield f"{case.model.family} {_settings(case.layout, ('tp', 'ep'))} {_settings(case.model, counts, ('family',))}"
    yield f"server: {_settings(case.server, ('dtype', 'backend', 'max_rank', 'slots'))}"
    for index, adapter in enumerate(case.adapters):
        yield f"{whose(index)}: {_settings(adapter, ('rank', 'alpha'))}"
    for index, step in enumerate(case.steps):
        yield f"step {index}: {_step(step, case.layout.dp)}".rstrip()


def _mapping(case: MappingCase) -> Iterator[str]:
    yield f"token mapping: {_settings(case, ('path', 'slot_ranks'), ('steps',))}"
    for index, step in enumerate(case.steps):
        segments = _listed([f"{segment.tokens} in slot {segment.slot}" for segment in step.segments])
        yield f"step {index}: local tokens: {segments or 'none'}; foreign tokens: {step.foreign}"


def describe(case: Case) -> list[str]:
    if isinstance(case, AlignmentCase):
        return [f"route alignment: {_settings(case, ('path', 'experts', 'top_k', 'block', 'segments'))}"]
    return list(_mapping(case) if isinstance(case, MappingCase) else _serving(case))
