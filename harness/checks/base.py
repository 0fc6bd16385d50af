"""What every check does with what a worker saw."""

import threading
from collections.abc import Callable
from typing import Any, Generic

from msgspec.structs import replace

from ...cases.checks import C
from ...cases.observations import Observation
from ..errors import one_line
from ..failures import Failure, Outcome

# transformers patches its own classes while it loads a model, and `matrix` judges in several threads.
USING_TRANSFORMERS = threading.Lock()
# Runs a control, and judges it.
Rerun = Callable[[Any], Outcome]
# Whether a case's outcome is known to be LoRA's doing, so that it needs no control.
Blame = Callable[[Any, Outcome], bool]


class Check(Generic[C]):
    def __init__(self, *comparisons: Callable[[C, Observation, Outcome], None]) -> None:
        """Each adds the failures in what was seen, even before a stop, and says if the case could have failed."""
        self._comparisons = comparisons

    def judge(self, case: C, seen: Observation) -> Outcome:
        outcome = Outcome(launches=seen.launches, specialisations=seen.specialisations, **seen.totals())
        outcome.operands = seen.operands
        for compare in self._comparisons:
            compare(case, seen, outcome)
        for hazard in seen.hazards:
            outcome.fail(*hazard)
        if stop := seen.stop:
            when = "" if stop.step is None else f", step {stop.step}"
            message = f"rank {stop.rank}{when}: {one_line(stop.message)}"
            details = (stop.locus, message, stop.adapter, stop.rank, stop.step)
            if stop.kind in ("refused", "absent", "error"):
                outcome.verdict, outcome.reason, outcome.trace = stop.kind, stop.message, stop.trace
                outcome.environment_mismatch = stop.environment_mismatch
                outcome.symbol, outcome.bridge = stop.symbol, stop.bridge
            else:
                outcome.fail(stop.kind, *details, trace=stop.trace)
            if stop.kind == "refused":
                outcome.refusal = Failure("refusal", *details, trace=stop.trace)
        # The same fault shows on every rank and in every layer. The first says it all.
        distinct = {(found.key, found.adapter): found for found in reversed(outcome.failures)}
        outcome.failures = [
            replace(found, warnings=tuple(dict.fromkeys(seen.warnings)))
            for found in outcome.failures
            if distinct[found.key, found.adapter] is found
        ]
        if outcome.failures:
            outcome.verdict = "finding"
        return outcome

    def judge_with_controls(self, case: C, seen: Observation, run: Rerun, is_due_to_lora: Blame) -> Outcome:
        """Like `judge`. But where more than LoRA's code runs, a check may `run` the case without LoRA too."""
        return self.judge(case, seen)


def failing_without_lora(outcome: Outcome, control: Outcome, doubts_the_reference: bool) -> Outcome:
    """What becomes of a case whose control, the same engine without LoRA, does not pass."""
    if not control.failures:
        return control
    found = control.failures[0]
    # A stop, or a call that fails, is not the reference's doing.
    gives_an_answer = not (found.is_stop or found.locus.aspect.endswith(" fails"))
    return Outcome(
        "error" if gives_an_answer and doubts_the_reference else "absent",
        reason=f"the engine fails without LoRA too: {found.kind} at {found.signature}: {one_line(found.message)}",
        trace=found.trace,
        stand_ins=outcome.stand_ins,
        resolved=outcome.resolved,
    )
