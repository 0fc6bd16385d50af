"""Named facts about an engine's history, beside those that any serving case has."""

import itertools
from collections.abc import Callable

from .events import as_needed, is_paused_after, name_index, whole_history
from .types import (
    Abort,
    Control,
    EngineCase,
    Event,
    EveryRoute,
    Generate,
    Load,
    Memory,
    Prompt,
    TimedUpdate,
    Unload,
)


def requests(case: EngineCase) -> list[Generate]:
    return [event for event in case.steps if isinstance(event, Generate)]


def _prompts(case: EngineCase) -> list[Prompt]:
    return [prompt for request in requests(case) for prompt in request.prompts]


def room_for_a_request(context: int, kv_tokens: int, page_size: int) -> int:
    """The most tokens that surely fit the context and the KV pool. SGLang keeps a few positions to itself."""
    return min(context, kv_tokens - 2 * page_size) - 8


def is_too_long(case: EngineCase, request: Generate, prompt: Prompt) -> bool:
    room = room_for_a_request(case.engine.context, case.engine.kv_tokens, case.engine.page_size)
    return prompt.tokens + request.new_tokens > room


def _has(case: EngineCase, action: str) -> bool:
    return any(isinstance(event, Control) and event.action.startswith(action) for event in case.steps)


def _bursts(case: EngineCase) -> list[list[Event]]:
    """Calls that may overlap: the engine is neither idle nor running between them."""
    bursts: list[list[Event]] = [[]]
    for step, event in enumerate(case.steps):
        if event.after.iterations is None and not is_paused_after(case.steps[:step]):
            bursts.append([])
        bursts[-1].append(event)
    return bursts


def is_instant_hang_up(event: Event) -> bool:
    """It comes while the tokenizer manager may still be at work on the call before."""
    return isinstance(event, Abort) and event.hangs_up and event.after.iterations == 0


def _is_batch(event: Event) -> bool:
    return isinstance(event, Generate) and (len(event.prompts) > 1 or event.samples > 1)


def _has_a_batch_beside_an_unload(case: EngineCase) -> bool:
    """An eviction from the host is an unload too, and any load or request can cause one."""
    unloading = Unload | Load | Generate if case.engine.host_slots else Unload
    return any(
        _is_batch(first) and isinstance(second, unloading)
        for burst in _bursts(case)
        for first, second in itertools.permutations(burst, 2)
    )


def calls_beside_a_swap(case: EngineCase) -> list[int]:
    """The steps that do not wait for the load before them, which gives a name other weights."""
    return [
        step
        for step, (load, event) in enumerate(itertools.pairwise(case.steps), 1)
        if isinstance(load, Load)
        and load.name_of not in (None, load.adapter)
        and event.after.iterations is not None
        and (case.engine.host_slots or any(isinstance(later, Unload) for later in case.steps[step:]))
    ]


def pauses_that_hold_an_unload(case: EngineCase) -> list[int]:
    """Those that keep requests, and within which the client waits for an unload, or for what may cause one."""
    unloading = Unload | Load if case.engine.host_slots else Unload
    history, found = whole_history(case), []
    for step, pause in enumerate(history):
        keeps = isinstance(pause, Control) and pause.action in ("pause-retract", "pause-in_place")
        if keeps and pause.after.iterations is not None:
            # Whatever has started since the engine was last idle may still be under way.
            first = max((n for n in range(step) if history[n].after.iterations is None), default=0)
            end = next((n for n in range(step + 1, len(history)) if not is_paused_after(history[:n])), None)
            calls = list(itertools.dropwhile(lambda e: not isinstance(e, unloading), history[first:end]))
            if any(call.after.iterations is None for call in calls[1:]):
                found.append(step)
    return found


def turns_with_another_adapter(case: EngineCase) -> list[int]:
    """The session's turns that follow one for another name, or a load of their own name."""
    turns = [
        step for step, event in enumerate(case.steps) if isinstance(event, Generate) and event.in_session
    ]

    def weights_at(step: int) -> tuple[int | None, int]:
        name = case.steps[step].prompts[0].adapter  # type: ignore[union-attr]
        return name, sum(isinstance(e, Load | Unload) and name_index(e) == name for e in case.steps[:step])

    return [turn for turn in turns if any(weights_at(one) != weights_at(turn) for one in turns if one < turn)]


def _aborts(case: EngineCase) -> bool:
    later = [event for burst in _bursts(case) for event in burst[1:]]
    by_pause = any(isinstance(event, Control) and event.action == "pause-abort" for event in later)
    return by_pause or any(isinstance(event, Abort) and not event.hangs_up for event in case.steps)


def _is_full_with_the_base(case: EngineCase, request: Generate) -> bool:
    askers = {prompt.adapter for prompt in request.prompts}
    return None in askers and len(askers) - 1 == case.engine.host_slots > 0


def _schedules_on_several_ranks(case: EngineCase) -> bool:
    return case.layout.attention_tp * case.engine.pp > 1


OF_HISTORIES: dict[str, Callable[[EngineCase], object]] = {
    "abort": _aborts,
    "hang-up": lambda c: any(isinstance(e, Abort) and e.hangs_up for e in c.steps),
    "instant-hang-up": lambda c: any(map(is_instant_hang_up, c.steps)),
    "reload-on-request": lambda c: c.engine.host_slots or any(isinstance(e, Unload) for e in c.steps),
    "pause": lambda c: _has(c, "pause"),
    "unload-awaited-in-a-pause": pauses_that_hold_an_unload,
    "update-from-disk": lambda c: any(isinstance(e, TimedUpdate) and e.from_disk for e in c.steps),
    "released-memory": lambda c: any(isinstance(e, Memory) and e.action == "release" for e in c.steps),
    "needless-resume": lambda c: any(as_needed(c, step) != [event] for step, event in enumerate(c.steps)),
    "folder-for-each-name": lambda c: c.engine.folder_for_each_name,
    "session-changes-adapter": turns_with_another_adapter,
    "streaming-session": lambda c: c.engine.streaming_session,
    "decode-server": lambda c: c.engine.role == "decodes",
    "more-adapters-than-slots": lambda c: len(c.adapters) >= c.server.slots,
    "adapter-in-the-model-name": lambda c: any(
        isinstance(e, EveryRoute) and e.naming != "field" for e in c.steps
    ),
    "flush": lambda c: _has(c, "flush"),
    "batch-request": lambda c: any(map(_is_batch, c.steps)),
    "batch-beside-an-unload": _has_a_batch_beside_an_unload,
    "call-beside-a-swap": calls_beside_a_swap,
    "samples": lambda c: any(r.samples > 1 for r in requests(c)),
    "full-batch-with-the-base": lambda c: any(_is_full_with_the_base(c, r) for r in requests(c)),
    "long-run-of-one-adapter": lambda c: (
        sum(prompt.tokens for prompt in _prompts(c)) > 256 and len(_prompts(c)) > 1
    ),
    "streamed": lambda c: any(r.streamed for r in requests(c)),
    "prompt-logprobs": lambda c: any(r.scores_prompt for r in requests(c)),
    "over-long": lambda c: any(is_too_long(c, r, p) for r in requests(c) for p in r.prompts),
    "id-as-cache-key": lambda c: any(prompt.cache_key == "id" for prompt in _prompts(c)),
    "host-slots": lambda c: c.engine.host_slots,
    "chunked-prefill": lambda c: c.engine.prefill_chunk,
    "mixed-chunk": lambda c: c.engine.mixed_chunk,
    "small-kv-pool": lambda c: c.engine.kv_tokens < 512,
    "overlap-scheduler": lambda c: c.engine.overlap_scheduler,
    "overlap-loading": lambda c: c.engine.overlap_loading,
    "drainer": lambda c: c.engine.drainer,
    "copies-end-apart": lambda c: (
        c.engine.overlap_loading and c.engine.copy_lag and _schedules_on_several_ranks(c)
    ),
    "drains-by-two-clocks": lambda c: (
        c.engine.drainer and c.engine.drain_after and c.engine.clock_gain and _schedules_on_several_ranks(c)
    ),
    "hierarchical-cache": lambda c: c.engine.prefix_cache in ("host", "file"),
    "cache-storage": lambda c: c.engine.prefix_cache == "file",
    "speculation": lambda c: c.engine.drafts,
    "pp": lambda c: c.engine.pp > 1,
    "http": lambda c: c.engine.http_workers,
    "tokenizer-workers": lambda c: c.engine.http_workers > 1,
    # The history that closes a case has prompts whose last token alone is scored.
    "pruned-logits": lambda c: True,
}
