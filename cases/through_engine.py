"""Turns a case for the layers into a history for the whole engine, to see whether a finding shows there."""

from msgspec.structs import replace

from .inputs import BadInput
from .limits import excess
from .types import (
    Batch,
    Case,
    Control,
    Engine,
    EngineCase,
    Event,
    Generate,
    Load,
    Prompt,
    ServingCase,
    Step,
    TimedLoad,
    TimedUnload,
    TimedUpdate,
    Unload,
)
from .validity import problem

# A layer's output reaches a logprob by a route that is weak for some tokens, and strong for others.
_FEWEST_TOKENS, _NEW_TOKENS = 8, 6


def calls_for(step: Step) -> list[Event]:
    if isinstance(step, Batch):
        lengths = [max(request.tokens, _FEWEST_TOKENS) for request in step.requests]
        prompts = tuple(Prompt(r.adapter, lengths[text], text) for text, r in enumerate(step.requests))
        return [Generate(prompts, _NEW_TOKENS, scores_prompt=step.scores_prompt)]
    if isinstance(step, Load):
        return [TimedLoad(step.adapter, step.name_of, step.flaw)]
    if isinstance(step, Unload):
        return [TimedUnload(step.adapter)]
    return [TimedUpdate(step.chunks, step.order), Control("flush")]


def engine_for(case: ServingCase) -> Engine:
    longest = max((request.tokens for batch in case.batches for request in batch.requests), default=0)
    drafts = next((batch.requests[0].tokens for batch in case.batches if batch.mode == "verify"), 0)
    return Engine(context=min(longest + 64, 1024), kv_tokens=4096, drafts=min(drafts, 8))


def as_history(case: ServingCase) -> EngineCase:
    """It may not be a valid case."""
    return EngineCase(
        model=case.model,
        layout=replace(case.layout, sampled_ranks=()),
        server=replace(case.server, bare=False, absorb_prefill=False),
        adapters=case.adapters,
        steps=tuple(call for step in case.steps for call in calls_for(step)),
        tier="real",
        seed=case.seed,
        engine=engine_for(case),
    )


def through_engine(case: Case) -> EngineCase:
    if isinstance(case, EngineCase):
        return case
    if not isinstance(case, ServingCase):
        raise BadInput("the engine cannot run this case: it has no model")
    dtype = case.server.dtype if case.server.backend == "triton_v2" else "float32"
    history = as_history(replace(case, server=replace(case.server, dtype=dtype)))
    if reason := problem(history) or excess(history):
        raise BadInput(f"the engine cannot run this case: {reason}")
    return history
