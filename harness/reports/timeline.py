"""A history as rows in time, each in the lanes of the adapters that it is about."""

from dataclasses import dataclass

from ...cases import events, wording
from ...cases.types import Batch, Case, EngineCase, Generate, Load, ServingCase, Unload

SERVER = "server"


@dataclass(frozen=True)
class Moment:
    step: int
    # Counted from the call before. Empty where steps simply follow each other.
    when: str
    lanes: list[str]
    is_request: bool
    text: str
    # The failure was seen here.
    fails: bool


def _lanes(step: object) -> list[str]:
    if isinstance(step, Generate | Batch):
        asking = step.prompts if isinstance(step, Generate) else step.requests
        return list(dict.fromkeys(wording.whose(one.adapter) for one in asking))
    if isinstance(step, Load | Unload):
        return [wording.whose(events.name_index(step))]
    return [SERVER]


def of(case: Case, failing_step: int | None) -> list[Moment]:
    """Empty for a case that is no history. An engine's closing calls are shown as far as the failure."""
    told: list[tuple[object, str, str]] = []
    if isinstance(case, EngineCase):
        calls = events.whole_history(case)[: max(len(case.steps), (failing_step or 0) + 1)]
        told = [(call, wording.of_timing(call.after), wording.of_event(call)) for call in calls]
    elif isinstance(case, ServingCase) and len(case.steps) > 1:
        told = [(step, "", wording.of_step(step, case.layout.dp)) for step in case.steps]
    return [
        Moment(
            number,
            when,
            _lanes(step),
            isinstance(step, Generate | Batch),
            text.strip(),
            number == failing_step,
        )
        for number, (step, when, text) in enumerate(told)
    ]
