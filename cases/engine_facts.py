"""Named facts about an engine's history, beside those that any serving case has."""

from collections.abc import Callable

from .types import Abort, Control, EngineCase, Generate, Load, Prompt, Unload


def requests(case: EngineCase) -> list[Generate]:
    return [event for event in case.steps if isinstance(event, Generate)]


def _prompts(case: EngineCase) -> list[Prompt]:
    return [prompt for request in requests(case) for prompt in request.prompts]


def is_too_long(case: EngineCase, request: Generate, prompt: Prompt) -> bool:
    """Or nearly so: SGLang keeps a few positions of the context and of the KV pool to itself."""
    engine = case.engine
    return prompt.tokens + request.new_tokens > min(engine.context, engine.kv_tokens - 2 * engine.page_size) - 8


def _has(case: EngineCase, action: str) -> bool:
    return any(isinstance(event, Control) and event.action.startswith(action) for event in case.steps)


OF_HISTORIES: dict[str, Callable[[EngineCase], object]] = {
    "abort": lambda c: any(isinstance(e, Abort) and not e.hangs_up for e in c.steps) or _has(c, "pause-abort"),
    "hang-up": lambda c: any(isinstance(e, Abort) and e.hangs_up for e in c.steps),
    "pause": lambda c: _has(c, "pause"),
    "flush": lambda c: _has(c, "flush"),
    "batch-request": lambda c: any(len(r.prompts) > 1 or r.samples > 1 for r in requests(c)),
    "samples": lambda c: any(r.samples > 1 for r in requests(c)),
    "base-in-a-batch": lambda c: any(len({p.adapter is None for p in r.prompts}) > 1 for r in requests(c)),
    "streamed": lambda c: any(r.streamed for r in requests(c)),
    "prompt-logprobs": lambda c: any(r.scores_prompt for r in requests(c)),
    "over-long": lambda c: any(is_too_long(c, r, p) for r in requests(c) for p in r.prompts),
    "id-as-cache-key": lambda c: any(prompt.cache_key == "id" for prompt in _prompts(c)),
    "overlapping-calls": lambda c: any(event.after.iterations is not None for event in c.steps[1:]),
    "adapters-change": lambda c: c.engine.host_slots or any(isinstance(e, Load | Unload) for e in c.steps),
    "host-slots": lambda c: c.engine.host_slots,
    "chunked-prefill": lambda c: c.engine.prefill_chunk,
    "mixed-chunk": lambda c: c.engine.mixed_chunk,
    "small-kv-pool": lambda c: c.engine.kv_tokens < 512,
    "overlap-scheduler": lambda c: c.engine.overlap_scheduler,
    "overlap-loading": lambda c: c.engine.overlap_loading,
    "drainer": lambda c: c.engine.drainer,
    "hierarchical-cache": lambda c: c.engine.prefix_cache in ("host", "file"),
    "cache-storage": lambda c: c.engine.prefix_cache == "file",
    "speculation": lambda c: c.engine.drafts,
    "pp": lambda c: c.engine.pp > 1,
    "http": lambda c: c.engine.http_workers,
    "tokenizer-workers": lambda c: c.engine.http_workers > 1,
    # The history that closes a case has prompts whose last token alone is scored.
    "pruned-logits": lambda c: True,
}
