"""The checks of any architecture. SGLang may be unable to serve its base model, which says nothing of LoRA."""

import dataclasses

from ....cases import launches
from ....cases.observations import Observation
from ....cases.types import ArchitectureCase
from ...failures import Outcome
from ..base import USING_TRANSFORMERS, Blame, Check, Rerun, failing_without_lora
from .wiring import wiring_failures


class AnyModelCheck(Check[ArchitectureCase]):
    def judge_with_controls(
        self, case: ArchitectureCase, seen: Observation, run: Rerun, is_due_to_lora: Blame
    ) -> Outcome:
        outcome, plain = self.judge(case, seen), launches.without_lora(case)
        if outcome.verdict in ("pass", "absent") or plain == case or is_due_to_lora(case, outcome):
            return outcome
        control = run(plain)
        # Of a start-up, a refusal without LoRA is the answer for these flags.
        if control.verdict == "error" or (control.verdict == "refused" and not case.kind.allocates_only):
            reason = f"the model cannot run here without LoRA either: {control.reason}"
            return dataclasses.replace(
                control, verdict="absent", reason=reason, refusal=None, resolved=outcome.resolved
            )
        if control.verdict != "pass":
            return failing_without_lora(outcome, control, doubts_the_reference=False)
        if outcome.wrong_values:
            # The base model may be wrong by little, and have passed by luck.
            seen.base_share_of_bound = control.share_of_bound
            return self.judge(case, seen)
        return outcome


def compare_answers(case: ArchitectureCase, seen: Observation, outcome: Outcome) -> None:
    """The real engine, on a small twin, gives PEFT's logprobs or turns the adapter down."""
    outcome.failures += wiring_failures(case, seen)
    if seen.calls:
        with USING_TRANSFORMERS:
            # Imported here because it brings in torch, transformers and PEFT.
            from .tables import judge_answers

            judge_answers(case, seen, outcome)


def compare_start_up(case: ArchitectureCase, seen: Observation, outcome: Outcome) -> None:
    """SGLang takes the flags for their card, and at the model's true widths every rank's buffers fit."""
    outcome.failures += wiring_failures(case, seen)
    outcome.effective, outcome.resolved, outcome.wrappers = bool(seen.wrappers), seen.resolved, seen.wrappers
