"""The controls for conditions on an engine's history."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from .engine_facts import calls_beside_a_swap, is_instant_hang_up, is_too_long, pauses_that_hold_an_unload
from .events import as_needed
from .types import Abort, Control, EngineCase, Event, EveryRoute, Generate, Timing

Edit = Callable[[EngineCase], EngineCase]


def _engine(**changes: Any) -> Edit:
    return lambda case: replace(case, engine=replace(case.engine, **changes))


def _requests(edit: Callable[[EngineCase, Generate], Generate]) -> Edit:
    return lambda case: replace(
        case, steps=tuple(edit(case, e) if isinstance(e, Generate) else e for e in case.steps)
    )


def _one_by_one(case: EngineCase) -> EngineCase:
    """Each prompt of a batch becomes a request of its own, and all start in the same instant."""
    steps: list[Event] = []
    for event in case.steps:
        if not isinstance(event, Generate):
            steps.append(event)
            continue
        for position, prompt in enumerate(event.prompts):
            after = Timing(0) if position else event.after
            steps.append(replace(event, prompts=(prompt,), samples=1, after=after))
    return replace(case, steps=tuple(steps))


def _without_aborts(case: EngineCase) -> EngineCase:
    """A pause that aborts then comes once there is nothing to abort."""

    def edited(event: Event) -> Event:
        is_pause = isinstance(event, Control) and event.action == "pause-abort"
        return replace(event, after=Timing()) if is_pause else event

    return replace(case, steps=tuple(edited(e) for e in case.steps if not isinstance(e, Abort) or e.hangs_up))


def _without_hang_ups(case: EngineCase) -> EngineCase:
    return replace(case, steps=tuple(e for e in case.steps if not (isinstance(e, Abort) and e.hangs_up)))


def _once_idle(chosen: Callable[[EngineCase], list[int]]) -> Edit:
    """The chosen steps wait until the engine has nothing left to do."""

    def edit(case: EngineCase) -> EngineCase:
        early = chosen(case)
        steps = (replace(e, after=Timing()) if step in early else e for step, e in enumerate(case.steps))
        return replace(case, steps=tuple(steps))

    return edit


def _named_by_the_field(case: EngineCase) -> EngineCase:
    steps = (replace(e, naming="field") if isinstance(e, EveryRoute) else e for e in case.steps)
    return replace(case, steps=tuple(steps))


def _without_needless_resumes(case: EngineCase) -> EngineCase:
    return replace(
        case, steps=tuple(call for step in range(len(case.steps)) for call in as_needed(case, step))
    )


def _shortened(case: EngineCase, request: Generate) -> Generate:
    prompts = tuple(replace(p, tokens=3) if is_too_long(case, request, p) else p for p in request.prompts)
    return replace(request, prompts=prompts)


def _with_words_as_keys(case: EngineCase, request: Generate) -> Generate:
    prompts = tuple(replace(p, cache_key="word") if p.cache_key == "id" else p for p in request.prompts)
    return replace(request, prompts=prompts)


CONTROLS: dict[str, Edit] = {
    "abort": _without_aborts,
    "adapter-in-the-model-name": _named_by_the_field,
    "batch-beside-an-unload": _one_by_one,
    "batch-request": _one_by_one,
    "cache-storage": _engine(prefix_cache="host"),
    "call-beside-a-swap": _once_idle(calls_beside_a_swap),
    "chunked-prefill": _engine(prefill_chunk=0, mixed_chunk=False),
    "copies-end-apart": _engine(copy_lag=0),
    "drainer": _engine(drainer=False),
    "drains-by-two-clocks": _engine(clock_gain=0),
    "full-batch-with-the-base": lambda case: _engine(host_slots=0, overlap_loading=False)(case),
    "hang-up": _without_hang_ups,
    "host-slots": _engine(host_slots=0, overlap_loading=False),
    "id-as-cache-key": _requests(_with_words_as_keys),
    "instant-hang-up": lambda case: replace(
        case, steps=tuple(replace(e, after=Timing(1)) if is_instant_hang_up(e) else e for e in case.steps)
    ),
    "mixed-chunk": _engine(mixed_chunk=False),
    "more-adapters-than-slots": lambda case: replace(
        _engine(host_slots=0, overlap_loading=False)(case),
        server=replace(case.server, slots=len(case.adapters) + 1),
    ),
    "needless-resume": _without_needless_resumes,
    "over-long": _requests(_shortened),
    "overlap-loading": _engine(overlap_loading=False),
    "overlap-scheduler": _engine(overlap_scheduler=False),
    "pp": _engine(pp=1),
    "samples": _requests(lambda _, request: replace(request, samples=1)),
    "streaming-session": _engine(streaming_session=False),
    "tokenizer-workers": _engine(http_workers=1),
    "unload-awaited-in-a-pause": _once_idle(pauses_that_hold_an_unload),
}
