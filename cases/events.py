"""What the calls in an engine's history send, and the calls that close every history."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from msgspec.structs import replace

from ..models.registry import family_of
from . import noise
from .types import (
    Abort,
    Control,
    Engine,
    EngineCase,
    Event,
    EveryRoute,
    Generate,
    Load,
    Memory,
    MemoryTag,
    Prompt,
    TimedLoad,
    TimedUnload,
    Unload,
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


def name_index(change: Load | Unload) -> int:
    """The adapter whose name the call uses."""
    return change.name_of if isinstance(change, Load) and change.name_of is not None else change.adapter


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


def missing_memory(case: EngineCase, step: int) -> set[str]:
    """The tags that are released before this step, and "values" if discarded weights have not been sent anew."""
    missing: set[str] = set()
    for event in case.steps[:step]:
        if isinstance(event, Memory):
            tags = set(event.tags or get_args(MemoryTag))
            if "weights" in tags and event.action == "release" and case.engine.memory_saver == "discards":
                tags.add("values")
            missing = missing | tags if event.action == "release" else missing - tags
        elif isinstance(event, Update):
            missing.discard("values")
    return missing


def as_needed(case: EngineCase, step: int) -> list[Event]:
    """The call, but a resume only for the memory that is released."""
    event = case.steps[step]
    if not (isinstance(event, Memory) and event.action == "resume"):
        return [event]
    asked = event.tags or get_args(MemoryTag)
    needed = tuple(tag for tag in asked if tag in missing_memory(case, step))
    if needed == asked:
        return [event]
    return [replace(event, tags=needed)] if needed else []


def _served(case: EngineCase, adapter: int | None) -> Event:
    if case.engine.role == "embeds":
        return EveryRoute(adapter)
    # A decode server is handed the first token.
    return Generate((Prompt(adapter),), 2 if case.engine.role == "decodes" else 1)


def whole_history(case: EngineCase) -> tuple[Event, ...]:
    """The case's own calls. Then each adapter's name is served and unloaded, and loaded and served again."""
    closing: list[Event] = [Control("continue")] if is_paused_after(case.steps) else []
    if case.engine.without_lora:
        return (*case.steps, *closing, _served(case, None))
    indices = range(len(case.adapters))
    for index in indices:
        closing += [_served(case, index), TimedUnload(index)]
    for index in indices:
        closing += [TimedLoad(index), _served(case, index)]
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
    """Every request asks for the base model, of a server that has no LoRA.

    A trainer's first step resumes memory that it never released. That is on trial too, and so left out here.
    """
    steps: list[Event] = []
    loads = Counter[int | None]()
    texts = defaultdict[object, int](_unlike_texts(case).__next__)

    def plain(prompt: Prompt) -> Prompt:
        """Prompts that could not share a cached prefix get different texts, so that they need as much memory."""
        identity = prompt.text, prompt.adapter, loads[prompt.adapter], prompt.cache_key
        return Prompt(None, prompt.tokens, texts[identity])

    for step, event in enumerate(case.steps):
        if isinstance(event, TimedLoad):
            loads[event.adapter] += 1
        if isinstance(event, Generate):
            steps.append(replace(event, prompts=tuple(map(plain, event.prompts))))
        elif isinstance(event, EveryRoute):
            steps.append(replace(event, adapter=None))
        elif isinstance(event, Memory):
            steps += as_needed(case, step)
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
