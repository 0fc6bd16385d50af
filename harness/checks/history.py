"""The real engine stays alive, answers every call, and gives the trainer's logprobs, in any history."""

from collections.abc import Iterator
from typing import Any

from ...cases import engine_facts, events, facts, limits, validity, wording
from ...cases.checks import Size
from ...cases.observations import Observation
from ...cases.types import EngineCase, Generate
from ...models.family import Rules
from ..failures import Outcome
from .base import Check
from .shared.calls import Ledger


class Histories(Check[EngineCase]):
    name = "history"
    live = True
    starts_engine = True
    whole_model = True
    weights = "unit-rows"

    def rules(self, case: Any) -> Rules:
        yield isinstance(case, EngineCase), "the history check takes a case of the type engine"
        yield from validity.serving_rules(case)
        yield from events.rules(case)

    def sizes(self, case: EngineCase, device: str) -> Iterator[Size]:
        yield from limits.serving_sizes(case, device)
        yield from limits.engine_sizes(case)

    def facts(self, case: EngineCase, adapter: int | None) -> set[str]:
        own = {name for name, has in engine_facts.OF_HISTORIES.items() if has(case)}
        return own | facts.serving_facts(case, adapter)

    def possible_facts(self) -> set[str]:
        return set(engine_facts.OF_HISTORIES)

    def describe(self, case: EngineCase) -> Iterator[str]:
        return wording.describe_engine(case)

    def without_lora(self, case: EngineCase) -> EngineCase | None:
        return None if case.engine.without_lora else events.without_lora(case)

    def yardstick(self, case: EngineCase) -> EngineCase | None:
        return None if case.engine.without_lora or case.server.dtype == "float32" else events.base_alone(case)

    def judge(self, case: EngineCase, seen: Observation, outcome: Outcome) -> None:
        if not seen.calls:
            return
        # Imported here because it brings in torch and transformers.
        from .shared.replies import Replies

        ledger = Ledger(case, seen.calls)
        replies = Replies(ledger, outcome, seen.base_share_of_bound)
        for step, call in seen.calls.items():
            if call.ended is not None:
                outcome.failures += ledger.failures(step)
            if isinstance(event := ledger.history[step], Generate):
                replies.judge(step, event)


CHECK = Histories()
