"""Reads the answers of SGLang's native API."""

from typing import Any

from ....cases.observations import Reply
from ....cases.types import Generate


class Answers:
    """Keeps the latest answer for each sample. Those of a stream repeat all that came before."""

    def __init__(self, event: Generate) -> None:
        self._samples = event.samples
        self._latest: dict[int, Reply] = {}

    def _note(self, position: int, answer: dict[str, Any]) -> None:
        details = answer["meta_info"]
        finish, outputs = details.get("finish_reason") or {}, details.get("output_token_logprobs") or ()
        tables = (details.get(f"{side}_token_ids_logprobs") or () for side in ("input", "output"))
        ids = answer.get("output_ids") or ()
        self._latest[position] = Reply(
            position // self._samples,
            # A decode server has no logprob for the token that it was handed, and lists a placeholder.
            tuple(ids if len(ids) == len(outputs) else (entry[1] for entry in outputs)),
            tuple(entry[0] for entry in (details.get("input_token_logprobs") or ())[1:]),
            tuple(entry[0] for entry in outputs),
            str(finish.get("message") or "aborted") if finish.get("type") == "abort" else None,
            tuple(tuple(entry[0] for entry in row) for table in tables for row in table if row),
        )

    def add(self, answer: Any) -> None:
        if isinstance(answer, list):
            for position, one in enumerate(answer):
                self._note(position, one)
        else:
            self._note(answer.get("index", 0), answer)

    def replies(self) -> list[Reply]:
        return [self._latest[position] for position in sorted(self._latest)]
