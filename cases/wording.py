"""A case in plain terms."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import fields

from .adapter_files import adapter_name
from .types import Batch, Case, Load, Request, ServingCase, Step, Unload

_MOST_LISTED = 8


def whose(adapter: int | None) -> str:
    return "base model" if adapter is None or adapter < 0 else f"adapter {adapter_name(adapter)}"


def listed(items: list[str], separator: str = ", ") -> str:
    rest = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def _text(value: Any) -> str:
    if isinstance(value, msgspec.Struct):
        return "/".join(_text(part) for part in msgspec.structs.astuple(value))
    return listed([_text(item) for item in value], ",") if isinstance(value, tuple) else str(value)


def settings(struct: msgspec.Struct, always: tuple[str, ...] = (), never: tuple[str, ...] = ()) -> str:
    """The fields that differ from their defaults."""
    shown = [
        field.name if value is True else f"{field.name}={_text(value)}"
        for field in fields(struct)
        if ((value := getattr(struct, field.name)) != field.default or field.name in always)
        and field.name not in never
    ]
    return " ".join(shown)


def _request(request: Request, dp: int) -> str:
    place = f" on DP rank {request.dp_rank}" if dp > 1 else ""
    tokens = "1 token" if request.tokens == 1 else f"{request.tokens} tokens"
    return f"{tokens} of {whose(request.adapter)}{place}"


def _step(step: Step, dp: int) -> str:
    if isinstance(step, Batch):
        requests = listed([_request(request, dp) for request in step.requests])
        return f"{step.mode} {requests} {settings(step, never=('requests', 'mode'))}"
    if isinstance(step, Load | Unload):
        return f"{type(step).__name__.lower()} {whose(step.adapter)} {settings(step, never=('adapter',))}"
    return f"update the base weights {settings(step, ('chunks',))}"


def describe_serving(case: ServingCase) -> Iterator[str]:
    counts = ("heads", "kv_heads", *(("experts", "top_k") if case.model.experts else ()))
    yield f"{case.model.family} {settings(case.layout, ('tp', 'ep'))} {settings(case.model, counts, ('family',))}"
    yield f"server: {settings(case.server, ('dtype', 'backend', 'max_rank', 'slots'))}"
    for index, adapter in enumerate(case.adapters):
        yield f"{whose(index)}: {settings(adapter, ('rank', 'alpha'))}"
    for index, step in enumerate(case.steps):
        yield f"step {index}: {_step(step, case.layout.dp)}".rstrip()


def describe(case: Case) -> list[str]:
    return list(case.kind.describe(case))
