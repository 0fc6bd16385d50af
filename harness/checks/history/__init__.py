"""The real engine stays alive, answers every call, and gives the trainer's logprobs, in any history."""

from ....cases import events
from ....cases.observations import Observation
from ....cases.types import EngineCase, EveryRoute, Generate
from ...failures import Outcome
from ..base import USING_TRANSFORMERS, Blame, Check, Rerun, failing_without_lora
from . import routes
from .calls import Obligations


def compare(case: EngineCase, seen: Observation, outcome: Outcome) -> None:
    if not seen.calls:
        return
    with USING_TRANSFORMERS:
        # Imported here because it brings in torch and transformers.
        from .replies import Replies

        obligations = Obligations(case, seen.calls)
        replies = Replies(obligations, outcome, seen.base_share_of_bound)
        for step, call in seen.calls.items():
            if call.ended is not None:
                outcome.failures += obligations.failures(step)
            if isinstance(event := obligations.history[step], Generate):
                replies.judge(step, event)
            elif isinstance(event, EveryRoute):
                routes.judge(step, event, call, outcome)


class HistoryCheck(Check[EngineCase]):
    def judge_with_controls(
        self, case: EngineCase, seen: Observation, run: Rerun, is_due_to_lora: Blame
    ) -> Outcome:
        if case.engine.without_lora:
            return self.judge(case, seen)
        if seen.calls and case.server.dtype != "float32":
            # The base model says what share of the worst-case bound real rounding takes.
            calibration = run(events.base_alone(case))
            if calibration.verdict != "pass":
                return failing_without_lora(Outcome(), calibration, doubts_the_reference=True)
            seen.base_share_of_bound = calibration.share_of_bound
        outcome = self.judge(case, seen)
        # Only LoRA's own streams are on trial.
        is_in_doubt = any(found.kind != "race" or found.locus.kernel for found in outcome.failures)
        if is_in_doubt and not is_due_to_lora(case, outcome):
            control = run(events.without_lora(case))
            if control.verdict != "pass":
                return failing_without_lora(outcome, control, doubts_the_reference=True)
        return outcome
