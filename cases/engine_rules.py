"""What makes an engine's history one that a release can be expected to serve."""

from ..models.family import Rules
from .engine_facts import room_for_a_request
from .events import attends_in_triton, is_paused_after, missing_memory
from .sites import targeted_sites
from .types import Abort, EngineCase, Event, EveryRoute, Generate, Load, Memory, TimedUnload, Timing, Update


def _suits_http(event: Event) -> bool:
    if isinstance(event, Abort):
        return event.hangs_up
    return isinstance(event, Generate | EveryRoute | Load | TimedUnload) and event.after == Timing()


def _is_awaited(case: EngineCase, step: int) -> bool:
    """Whether the call starts on an idle engine, and the next one waits for it."""
    return all(event.after == Timing() for event in case.steps[step : step + 2])


def _of_memory(case: EngineCase) -> Rules:
    """A GPU fails on the first use of released memory, with LoRA or without."""
    for step, event in enumerate(case.steps):
        missing, is_paused = missing_memory(case, step), is_paused_after(case.steps[: step + 1])
        if isinstance(event, Memory):
            yield _is_awaited(case, step), "a release or a resume overlaps no other call"
        elif isinstance(event, Update):
            yield "weights" not in missing, "weights are resumed before they are updated"
            yield "values" not in missing or _is_awaited(case, step), "discarded weights are waited for"
        elif isinstance(event, Generate) or is_paused_after(case.steps[:step]):
            yield (
                is_paused or not missing,
                "no request runs while memory is released, or weights are discarded",
            )
    yield (
        not missing_memory(case, len(case.steps)),
        "a history ends with all memory resumed, and weights in it",
    )


def _of_the_session(case: EngineCase) -> Rules:
    turns = {step: e for step, e in enumerate(case.steps) if isinstance(e, Generate) and e.in_session}
    for step, turn in turns.items():
        yield len(turn.prompts) == turn.samples == 1 and not turn.scores_prompt, "a turn has one plain prompt"
        is_alone = _is_awaited(case, step) and not is_paused_after(case.steps[:step])
        yield (
            is_alone and not case.engine.http_workers,
            "a turn overlaps no other call, and is not sent over HTTP",
        )
    engine, tokens = case.engine, sum(turn.prompts[0].tokens + turn.new_tokens for turn in turns.values())
    room = room_for_a_request(engine.context, engine.kv_tokens, engine.page_size)
    yield not turns or tokens <= room, "the session's turns must fit the context together"


def _of_the_role(case: EngineCase) -> Rules:
    engine, requests = case.engine, [event for event in case.steps if isinstance(event, Generate)]
    if engine.role == "embeds":
        yield (
            engine.http_workers and not requests,
            "a server of embeddings is asked over HTTP, on every route",
        )
    if engine.role == "decodes":
        adapts_attention = any(site.name == "o_proj" for site in targeted_sites(case))
        yield not adapts_attention, "a decode server has no keys and values, so no adapter may be on o_proj"
        yield not any(r.scores_prompt or r.in_session for r in requests), "a decode server sees no prompt"
        yield (
            case.server.dtype == "float32" and not engine.http_workers,
            "a decode server is stepped, in float32",
        )


def rules(case: EngineCase) -> Rules:
    """Apart from these, the calls may come in any order."""
    server, engine, adapters = case.server, case.engine, case.adapters
    yield (
        not (server.slots_before or server.absorb_prefill),
        "an engine has no far slots, and chooses how it attends",
    )
    if server.graph_batch or server.graph_tokens:
        yield attends_in_triton(case), "an engine's graphs need plain attention, with heads of 64 or 128"
    at_startup = [adapter for adapter in adapters if adapter.at_startup]
    yield (
        sum(adapter.pinned for adapter in at_startup) < server.slots,
        "pinned adapters must leave a slot free",
    )
    if engine.host_slots:
        yield engine.host_slots >= max(server.slots, len(at_startup)), "the host has too few slots"
    if engine.overlap_loading:
        yield (
            0 < engine.host_slots <= 2 * server.slots,
            "overlap loading needs at most two host slots for each slot",
        )
    yield engine.prefill_chunk % engine.page_size == 0, "a chunk of a prefill is a whole number of pages"
    yield engine.prefill_chunk or not engine.mixed_chunk, "mixed chunks need a chunked prefill"
    yield engine.pp <= len(case.model.layers), "each stage of a pipeline needs a layer"
    yield (
        engine.pp == 1 or not (engine.overlap_scheduler or engine.mixed_chunk),
        "a pipeline has its own schedule",
    )
    if engine.prefix_cache in ("host", "file"):
        yield case.layout.tp * engine.pp == 1, "the hierarchical cache is stepped on one rank only"
    if engine.http_workers:
        yield (
            all(adapter.source != "bucket" for adapter in adapters),
            "over HTTP, no adapter comes as a bucket",
        )
        yield (
            all(map(_suits_http, case.steps)),
            "over HTTP, each call waits for the last, unless it hangs up on it",
        )
    for event in case.steps:
        if isinstance(event, Generate):
            yield event.prompts, "a request needs a prompt"
            is_plain = len(event.prompts) == 1 and not (event.streamed or event.scores_prompt)
            yield (
                not event.openai or (engine.http_workers and is_plain),
                "the OpenAI route takes one plain prompt",
            )
            keys = {(prompt.cache_key, prompt.key_of) for prompt in event.prompts}
            yield len(keys) == 1, "the prompts of one request have one cache key"
        elif isinstance(event, EveryRoute):
            yield engine.http_workers, "routes need the HTTP server"
        elif isinstance(event, Load):
            yield event.adapter < len(adapters), "a load names an adapter that is not there"
            from_disk = adapters[event.adapter].source in ("safetensors", "bin")
            flaws = (None, "rank-too-large", "dora", *(("missing-file", "added-tokens") if from_disk else ()))
            yield event.flaw in flaws, "that flaw does not fit the adapter's source"
    yield from _of_memory(case)
    yield from _of_the_session(case)
    yield from _of_the_role(case)
