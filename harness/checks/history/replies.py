"""Compares the logprobs that an engine has answered with the trainer's."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....cases import events
from ....cases.activations import BASE
from ....cases.noise import Floats
from ....cases.observations import Locus, Reply
from ....cases.types import Generate
from ....cases.wording import whose
from ....reference.sequences import Sequences
from ...failures import LOGPROBS, Drift, Failure, Outcome, WrongValues
from ..tensors import picture
from .calls import Obligations

# An adapter's effect counts if it is this many times what is let pass unseen.
_CLEAR_EFFECT = 4
# The largest of the base model's 50 errors is a little over two standard deviations. Four times that is nine.
_MARGIN_OVER_THE_BASE = 4


class _Served:
    """One reply, as the tokens and the logprobs of a sequence."""

    def __init__(self, sequences: Sequences, prompt_ids: list[int], reply: Reply, share: float) -> None:
        """`share` is how much of the worst-case bound is allowed."""
        self._sequences, self._share = sequences, share
        self.ids = (*prompt_ids, *reply.output_ids)
        self.got = np.array([*reply.prompt_logprobs, *reply.output_logprobs], dtype=np.float64)
        self.scored = slice(len(self.ids) - 1 - len(self.got), None)

    def expected(self, adapter: int) -> Floats:
        return self._sequences.logprobs(adapter, self.ids)[self.scored]

    def distance(self, adapter: int) -> float:
        return float(np.nan_to_num(np.abs(self.got - self.expected(adapter)), nan=np.inf).max(initial=0))

    def bounds(self, adapter: int) -> Floats:
        negligible = np.full(len(self.got), self._sequences.negligible)
        if self.distance(adapter) <= self._sequences.negligible:
            return negligible
        bounds: Floats = np.maximum(negligible, self._share * self.worst_case(adapter))
        return bounds

    def worst_case(self, adapter: int) -> Floats:
        return self._sequences.bounds(adapter, self.ids)[self.scored]

    def is_that_of(self, adapter: int) -> bool:
        return self.distance(adapter) <= self._sequences.negligible

    def is_far_from(self, sequences: Sequences, adapter: int, bounds: Floats) -> bool:
        other = sequences.logprobs(adapter, self.ids)[self.scored]
        return bool((np.abs(self.got - other) > _CLEAR_EFFECT * bounds).any())


class Replies:
    def __init__(self, obligations: Obligations, outcome: Outcome, base_share: float) -> None:
        """In half precision the worst case is as large as an adapter's effect. `base_share` narrows it."""
        self._share = min(1.0, _MARGIN_OVER_THE_BASE * base_share) or 1.0
        self._obligations, self._case, self._outcome = obligations, obligations.case, outcome
        self._sequences = functools.cache(functools.partial(Sequences, obligations.case))

    def _wrong_shape(self, step: int, message: str) -> None:
        self._outcome.fail("wrong-shape", LOGPROBS, f"step {step}: {message}", step=step)

    def _could_have_failed(self, served: _Served, adapter: int, updates: int) -> bool:
        """Whether the adapter has a clear effect, or the latest weight update has."""
        bounds = served.bounds(adapter)
        if adapter != BASE and served.is_far_from(self._sequences(updates), BASE, bounds):
            return True
        return updates > 0 and served.is_far_from(self._sequences(updates - 1), adapter, bounds)

    def _compare(self, step: int, position: int, served: _Served, allowed: list[int], updates: int) -> None:
        outcome, adapter = self._outcome, min(allowed, key=served.distance)
        expected, bounds = served.expected(adapter), served.bounds(adapter)
        difference = np.abs(served.got - expected)
        # Written so that NaN counts as different.
        wrong = ~(difference <= bounds)
        if not wrong.any():
            outcome.effective = outcome.effective or self._could_have_failed(served, adapter, updates)
            if self._case.server.dtype != "float32":
                share = float((difference / served.worst_case(adapter)).max())
                outcome.share_of_bound = max(outcome.share_of_bound, share)
            if len(bounded := difference[np.isfinite(bounds)]):
                drift = Drift(float(bounded.max()), float(bounded.mean()), len(bounded))
                outcome.drift = drift + (outcome.drift or Drift())
            return
        first = int(np.argmax(wrong))
        message = (
            f"step {step}, answer {position}, token {served.scored.start + first + 1} ({whose(adapter)}): "
            f"logprob {served.got[first]:.6g}, expected {expected[first]:.6g} within {bounds[first]:.2g}"
        )
        for other in (BASE, *range(len(self._case.adapters))):
            if served.is_that_of(other):
                message += f"\nthese are the logprobs of the {whose(other)}"
                break
        found = Failure("wrong-value", LOGPROBS, message, adapter, None, step, picture(wrong[None]))
        outcome.add(found, (step, position), WrongValues(served.got, wrong, 2 * np.nan_to_num(bounds)))

    def _session_before(self, step: int) -> Iterator[int]:
        for earlier, turn in self._obligations.earlier_turns(step).items():
            yield from events.token_ids(self._case, turn.prompts[0])
            yield from self._obligations.calls[earlier].replies[0].output_ids

    def judge(self, step: int, event: Generate) -> None:
        obligations, call = self._obligations, self._obligations.calls[step]
        is_whole = call.ended is not None and call.error is None and not obligations.is_interrupted(step)
        if is_whole and len(call.replies) != (due := len(event.prompts) * event.samples):
            self._wrong_shape(step, f"there are {len(call.replies)} answers, not {due}")
            return
        updates = obligations.weight_updates(step)
        for position, reply in enumerate(call.replies):
            if reply.aborted or not reply.output_ids:
                continue
            prompt = event.prompts[reply.prompt]
            counts = len(reply.prompt_logprobs), len(reply.output_logprobs)
            wanted = (prompt.tokens - 1 if event.scores_prompt else 0), event.new_tokens
            if counts[0] != wanted[0] or (is_whole and obligations.fits(event) and counts != wanted):
                self._wrong_shape(
                    step, f"it has {counts} logprobs for its prompt and its output, not {wanted}"
                )
            elif not (allowed := obligations.adapters_for(step, prompt)):
                message = f"step {step}: the {whose(prompt.adapter)} is served, and was never loaded"
                self._outcome.fail("wrong-state", Locus(aspect="generate succeeds"), message, step=step)
            elif updates is not None:
                ids = [*self._session_before(step), *events.token_ids(self._case, prompt)]
                if self._case.engine.role == "decodes":
                    # The first token and its logprob are the prefill server's.
                    reply = replace(reply, output_logprobs=reply.output_logprobs[1:])
                served = _Served(self._sequences(updates), ids, reply, self._share)
                self._compare(step, position, served, allowed, updates)
