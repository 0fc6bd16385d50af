"""Compares an engine's logprobs over the whole vocabulary with PEFT's, and says which modules are lost."""

from collections import defaultdict

import numpy as np

from ....cases import launches
from ....cases.activations import BASE
from ....cases.noise import Floats
from ....cases.observations import Call, Locus, Observation
from ....cases.types import ArchitectureCase
from ....cases.wording import whose
from ....models.keys import module_name
from ....models.published import CannotBuild
from ....reference.scores import Scores, distance
from ...errors import printable
from ...failures import LOGPROBS, Drift, Failure, Outcome, WrongValues
from ..pool_state import not_in_the_pool

# The engine's own rounding may take from a lost module's effect as much as the bound.
_CLEAR_EFFECT = 1.5
# A base model that strays from transformers' does so by another amount for each prompt and adapter.
_BEYOND_THE_BASE = 3


def _lost_modules(scores: Scores, got: Floats) -> list[str]:
    """The modules without which the reference gives what the engine did. Empty if there is no such set."""
    by_name = defaultdict(list)
    for module in scores.modules:
        by_name[module_name(module)].append(module)

    def gap(names: list[str]) -> float:
        table = scores.without(module for name in names for module in by_name[name])
        return float(np.median((distance(got, table) / scores.bounds).max(axis=1)))

    # From either end, since the loss of a few shows only once most of the rest are right.
    for lost in ([], list(by_name)):
        nearest = gap(lost)
        while nearest > 1:
            steps = [[n for n in by_name if (n in lost) != (n == name)] for name in by_name]
            found, step = min(((gap(step), step) for step in steps), default=(nearest, lost))
            if found >= nearest:
                break
            nearest, lost = found, step
        if nearest <= 1:
            return lost
    return []


def _compare(
    case: ArchitectureCase, asker: int | None, calls: list[Call], seen: Observation, outcome: Outcome
) -> None:
    replies, adapter = [call.replies[0] for call in calls], BASE if asker is None else asker
    if any(len(reply.table) != launches.SCORED + launches.NEW_TOKENS for reply in replies):
        message = f"the {whose(asker)} gets logprobs for {len(replies[0].table)} places"
        outcome.fail("wrong-shape", LOGPROBS, message, adapter)
        return
    prompts = launches.prompts(case, asker)
    scores = Scores(
        case, asker, [[*ids, *reply.output_ids] for ids, reply in zip(prompts, replies, strict=True)]
    )
    got = np.array([reply.table for reply in replies], dtype=np.float64)
    apart = distance(got, scores.expected)
    if not scores.differs(got):
        unseen = [one for one in scores.modules if not scores.differs(scores.without([one]), _CLEAR_EFFECT)]
        outcome.effective |= len(unseen) < len(scores.modules)
        outcome.unseen |= {(adapter, module) for module in unseen}
        outcome.drift = Drift(float(apart.max()), float(apart.mean()), apart.size) + (
            outcome.drift or Drift()
        )
        outcome.share_of_bound = max(
            outcome.share_of_bound, float(np.median((apart / scores.bounds).max(axis=1)))
        )
        return
    if seen.unfilled:
        outcome.verdict = "absent"
        outcome.reason = f"the twin's checkpoint does not fill SGLang's {printable(min(seen.unfilled))}"
        return
    if not scores.differs(got, _BEYOND_THE_BASE * seen.base_share_of_bound):
        outcome.verdict = "absent"
        outcome.reason = "the engine's logprobs are nearly as far from transformers' without LoRA too"
        return
    lost = _lost_modules(scores, got)
    message = (
        f"the logprobs of the {whose(asker)} are {np.median(apart):.2g} off, "
        f"and rounding explains {np.median(scores.bounds):.2g}"
    )
    if lost:
        message += f"\nthey are those of the adapter without {printable(', '.join(lost))}"
    found = Failure(
        "dropped-weights" if lost else "wrong-value", LOGPROBS, message, adapter, parts=tuple(lost)
    )
    wrong = np.broadcast_to((apart > scores.bounds)[..., None], got.shape)
    # The bound is on a mean, and single tokens lie further out.
    outcome.add(
        found, None, WrongValues(got, wrong, np.broadcast_to(8 * scores.bounds[..., None], got.shape))
    )


def _note_error(call: Call, adapter: int | None, outcome: Outcome) -> None:
    message = f"a call for the {whose(adapter)} fails: {call.error}"
    if call.exception or adapter is None:
        outcome.fail("crash", Locus(aspect=call.exception or "generate fails"), message, adapter)
    else:
        outcome.verdict, outcome.reason = "refused", str(call.error)
        outcome.refusal = Failure("refusal", Locus(aspect="load"), message, adapter)


def judge_answers(case: ArchitectureCase, seen: Observation, outcome: Outcome) -> None:
    calls: dict[int | None, list[Call]] = defaultdict(list)
    updating = len(launches.update_calls(case))
    if failed := next((call for step, call in seen.calls.items() if step < updating and call.error), None):
        outcome.fail("wrong-state", Locus(aspect="update fails"), f"the weight update fails: {failed.error}")
        return
    for step, (asker, _) in enumerate(launches.calls(case), updating):
        if step in seen.calls and seen.calls[step].ended is not None:
            calls[asker].append(seen.calls[step])
    for asker, made in calls.items():
        if failed := next((call for call in made if call.error is not None), None):
            _note_error(failed, asker, outcome)
        elif not seen.stop:
            try:
                _compare(case, asker, made[-launches.PROMPTS :], seen, outcome)
            except CannotBuild as reason:
                outcome.verdict, outcome.reason, outcome.environment_mismatch = "absent", str(reason), True
                return
            strays = [] if asker is None else launches.strays(case.adapters[asker])
            if lost := [stray.key for stray in strays if stray.size not in seen.markers]:
                outcome.failures.append(not_in_the_pool(asker, lost))
