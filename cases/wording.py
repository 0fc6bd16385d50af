"""A case in plain terms."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import fields

from ..models.keys import module_name
from . import launches
from .adapter_files import adapter_name
from .checks import kinds
from .types import (
    Abort,
    ArchitectureCase,
    Batch,
    Case,
    Control,
    EngineCase,
    Event,
    EveryRoute,
    Generate,
    Load,
    Memory,
    Prompt,
    Request,
    ServingCase,
    Step,
    Timing,
    Unload,
)

NAMINGS = {"field": "lora_path", "suffix": "model:adapter", "bare": "its bare name"}
_MOST_LISTED = 8
_TELLING_SETTINGS = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("alora_invocation_tokens", "layer_replication"),
)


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


def of_step(step: Step, dp: int) -> str:
    if isinstance(step, Batch):
        requests = listed([_request(request, dp) for request in step.requests])
        return f"{step.mode} {requests} {settings(step, never=('requests', 'mode'))}"
    if isinstance(step, Load | Unload):
        verb = "load" if isinstance(step, Load) else "unload"
        return f"{verb} {whose(step.adapter)} {settings(step, never=('adapter', 'after'))}"
    return f"update the base weights {settings(step, ('chunks',), ('after',))}"


def _set_up(case: ServingCase) -> Iterator[str]:
    counts = ("heads", "kv_heads", *(("experts", "top_k") if case.model.experts else ()))
    yield f"{case.model.family} {settings(case.layout, ('tp', 'ep'))} {settings(case.model, counts, ('family',))}"
    yield f"server: {settings(case.server, ('dtype', 'backend', 'max_rank', 'slots'))}"
    for index, adapter in enumerate(case.adapters):
        yield f"{whose(index)}: {settings(adapter, ('rank', 'alpha'))}"


def describe_serving(case: ServingCase) -> Iterator[str]:
    yield from _set_up(case)
    for index, step in enumerate(case.steps):
        yield f"step {index}: {of_step(step, case.layout.dp)}".rstrip()


def of_timing(timing: Timing) -> str:
    if timing.iterations is None:
        return "once idle"
    waits = {"iteration": timing.iterations, "turn": timing.turns}
    counted = [f"{count} {unit}{'s' if count > 1 else ''}" for unit, count in waits.items() if count]
    return f"after {' and '.join(counted)}" if counted else "at once"


def _prompt(prompt: Prompt) -> str:
    further = settings(prompt, never=("adapter", "tokens"))
    return _request(Request(prompt.adapter, prompt.tokens), 1) + (f" ({further})" if further else "")


def of_event(event: Event) -> str:
    if isinstance(event, Generate):
        prompts = listed([_prompt(prompt) for prompt in event.prompts])
        return f"generate from {prompts} {settings(event, never=('prompts', 'after'))}"
    if isinstance(event, Abort):
        which = {None: "every request", 0: "the latest request"}.get(
            event.back, f"the request {event.back} before the latest"
        )
        return f"{'hang up on' if event.hangs_up else 'abort'} {which}"
    if isinstance(event, Control):
        return event.action.replace("pause-", "pause in the mode ")
    if isinstance(event, Memory):
        return f"{event.action} the memory of {', '.join(event.tags) or 'all tags'}"
    if isinstance(event, EveryRoute):
        streamed = ", streamed" if event.streamed else ""
        return f"ask every route for the {whose(event.adapter)}, by {NAMINGS[event.naming]}{streamed}"
    return of_step(event, 1)


def describe_engine(case: EngineCase) -> Iterator[str]:
    yield from _set_up(case)
    yield f"engine: {settings(case.engine) or 'no further flags'}"
    for index, event in enumerate(case.steps):
        yield f"step {index}, {of_timing(event.after)}: {of_event(event)}".rstrip()
    yield f"from step {len(case.steps)}: serve and unload each adapter, then load and serve each"


def describe(case: Case) -> list[str]:
    return list(kinds()[case.check].describe(case))


def describe_launch(case: ArchitectureCase) -> Iterator[str]:
    size = f"at its true widths on one {case.gpu}" if case.kind.allocates_only else "as a small twin"
    yield f"{launches.architecture(case)} {size}" + (", with an image" if case.image else "")
    yield "server: " + " ".join(
        name if value == "true" else f"{name}={_text(json.loads(value))}" for name, value in case.flags
    )
    if case.updated:
        yield "it starts with other base weights, and is sent these"
    if case.variables:
        yield "environment: " + " ".join(f"{name}={value}" for name, value in case.variables)
    for index, adapter in enumerate(case.adapters):
        config = launches.parsed(adapter.config)
        shown = " ".join(f"{name}={config[name]}" for name in _TELLING_SETTINGS if config.get(name))
        names = sorted({module_name(tensor.key) for tensor in adapter.tensors})
        yield f"{whose(index)}, loaded {adapter.loaded}: {shown} on {listed(names)}"
        if adapter.other_file:
            yield f"its folder also holds {adapter.other_file.name}"
