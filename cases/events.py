"""What the calls in an engine's history send, and the calls that close every history."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ..models.family import Rules
from ..models.registry import family_of
from . import noise
from .types import (
    Abort,
    Control,
    Engine,
    EngineCase,
    Event,
    Generate,
    Load,
    Prompt,
    TimedLoad,
    TimedUnload,
    Timing,
    Update,
)


def token_ids(case: EngineCase, prompt: Prompt) -> list[int]:
    ids: list[int] = (
        noise.bits(case.seed, f"text/{prompt.text}", (prompt.tokens,)) % case.model.vocab
    ).tolist()
    return ids


def attends_in_triton(case: EngineCase) -> bool:
    """Whether a GPU attends in Triton. SGLang's torch backend takes any other model, and cannot be captured."""
    return case.model.head_size in (64, 128) and not family_of(case.model).latent_attention


def name_index(load: Load) -> int:
    """The adapter whose name the load uses."""
    return load.adapter if load.name_of is None else load.name_of


def with_weights(case: EngineCase, updates: int) -> EngineCase:
    """A case with no history, which has the base weights that this many updates lead to."""
    return replace(case, steps=(), version=case.version + updates)


def updates_before(case: EngineCase, step: int) -> int:
    return sum(isinstance(event, Update) for event in case.steps[:step])


def aborted_among(calls: tuple[Event, ...], step: int) -> list[int]:
    """The requests that the abort at this step is meant for."""
    abort = calls[step]
    assert isinstance(abort, Abort)
    latest_first = [earlier for earlier in reversed(range(step)) if isinstance(calls[earlier], Generate)]
    return latest_first if abort.back is None else latest_first[abort.back : abort.back + 1]


def aborted_steps(case: EngineCase, step: int) -> list[int]:
    return aborted_among(case.steps, step)


def is_paused_after(events: tuple[Event, ...]) -> bool:
    switches = [event.action for event in events if isinstance(event, Control) and event.action != "flush"]
    return bool(switches) and switches[-1] != "continue"


def whole_history(case: EngineCase) -> tuple[Event, ...]:
    """The case's own calls. Then each adapter's name is served and unloaded, and loaded and served again."""
    closing: list[Event] = [Control("continue")] if is_paused_after(case.steps) else []
    if case.engine.without_lora:
        return (*case.steps, *closing, Generate((Prompt(None),)))
    indices = range(len(case.adapters))
    for index in indices:
        closing += [Generate((Prompt(index),)), TimedUnload(index)]
    for index in indices:
        closing += [TimedLoad(index), Generate((Prompt(index),))]
    return (*case.steps, *closing)


def _unlike_texts(case: EngineCase) -> Iterator[int]:
    """No two start with the same token, until half of the vocabulary is used."""
    openings: set[int] = set()
    for text in itertools.count():
        (first,) = token_ids(case, Prompt(tokens=1, text=text))
        if first not in openings or 2 * len(openings) >= case.model.vocab:
            openings.add(first)
            yield text


def without_lora(case: EngineCase) -> EngineCase:
    """Every request asks for the base model, of a server that has no LoRA."""
    steps: list[Event] = []
    loads = Counter[int | None]()
    texts = defaultdict[object, int](_unlike_texts(case).__next__)

    def plain(prompt: Prompt) -> Prompt:
        """Prompts that could not share a cached prefix get different texts, so that they need as much memory."""
        identity = prompt.text, prompt.adapter, loads[prompt.adapter], prompt.cache_key
        return Prompt(None, prompt.tokens, texts[identity])

    for event in case.steps:
        if isinstance(event, TimedLoad):
            loads[event.adapter] += 1
        if isinstance(event, Generate):
            steps.append(replace(event, prompts=tuple(map(plain, event.prompts))))
        elif isinstance(event, TimedLoad | TimedUnload):
            # An abort of no request keeps the timing of the calls after it.
            steps.append(Abort(back=len(case.steps), hangs_up=True, after=event.after))
        else:
            steps.append(event)
    return replace(case, steps=tuple(steps), engine=replace(case.engine, without_lora=True))


def base_alone(case: EngineCase) -> EngineCase:
    """The same model on a plain server without LoRA, which scores a few dozen tokens."""
    request = Generate(tuple(Prompt(None, 16, text) for text in range(3)), 2, scores_prompt=True)
    server = replace(case.server, graph_batch=0, graph_tokens=0)
    return replace(case, server=server, steps=(request,), engine=Engine(pp=case.engine.pp, without_lora=True))


def _suits_http(event: Event) -> bool:
    if isinstance(event, Abort):
        return event.hangs_up
    return isinstance(event, Generate | Load | TimedUnload) and event.after == Timing()


def rules(case: EngineCase) -> Rules:
    """The rules for the server, and for each call alone. The calls may come in any order."""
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
        elif isinstance(event, Load):
            yield event.adapter < len(adapters), "a load names an adapter that is not there"
            from_disk = adapters[event.adapter].source in ("safetensors", "bin")
            flaws = (None, "rank-too-large", "dora", *(("missing-file", "added-tokens") if from_disk else ()))
            yield event.flaw in flaws, "that flaw does not fit the adapter's source"
