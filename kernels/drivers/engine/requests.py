"""A request as SGLang's native API takes it, and its answers as replies."""

from typing import Any

from ....cases import events
from ....cases.adapter_files import adapter_name
from ....cases.observations import Reply
from ....cases.types import EngineCase, Generate, Prompt


def request_ids(step: int, event: Generate) -> list[str]:
    """An abort also hits every id that starts with the one it names."""
    return [f"step-{step}-prompt-{position}." for position in range(len(event.prompts))]


def _cache_key(prompt: Prompt, adapter_ids: dict[str, str]) -> str | None:
    if prompt.cache_key == "none":
        return None
    word = f"key-{prompt.key_of}"
    return adapter_ids.get(adapter_name(prompt.key_of), word) if prompt.cache_key == "id" else word


def body(case: EngineCase, step: int, event: Generate, adapter_ids: dict[str, str]) -> dict[str, Any]:
    by_prompt: dict[str, list[Any]] = {
        "rid": request_ids(step, event),
        "input_ids": [events.token_ids(case, prompt) for prompt in event.prompts],
        "lora_path": [None if p.adapter is None else adapter_name(p.adapter) for p in event.prompts],
    }
    fields = {
        name: values if len(values) > 1 else values[0] for name, values in by_prompt.items() if any(values)
    }
    sampling = {"temperature": 0, "max_new_tokens": event.new_tokens, "ignore_eos": True, "n": event.samples}
    # Older releases take one key for a whole batch.
    if key := _cache_key(event.prompts[0], adapter_ids):
        fields["extra_key"] = key
    return fields | {
        "sampling_params": sampling,
        "stream": event.streamed,
        "return_logprob": True,
        "logprob_start_len": 0 if event.scores_prompt else -1,
    }


class Answers:
    """Keeps the latest answer for each sample. Those of a stream repeat all that came before."""

    def __init__(self, event: Generate) -> None:
        self._samples = event.samples
        self._latest: dict[int, Reply] = {}

    def _note(self, position: int, answer: dict[str, Any]) -> None:
        details = answer["meta_info"]
        finish, outputs = details.get("finish_reason") or {}, details.get("output_token_logprobs") or ()
        self._latest[position] = Reply(
            position // self._samples,
            tuple(entry[1] for entry in outputs),
            tuple(entry[0] for entry in (details.get("input_token_logprobs") or ())[1:]),
            tuple(entry[0] for entry in outputs),
            str(finish.get("message") or "aborted") if finish.get("type") == "abort" else None,
        )

    def add(self, answer: Any) -> None:
        if isinstance(answer, list):
            for position, one in enumerate(answer):
                self._note(position, one)
        else:
            self._note(answer.get("index", 0), answer)

    def replies(self) -> list[Reply]:
        return [self._latest[position] for position in sorted(self._latest)]
