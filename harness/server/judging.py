"""Tells a broken law from the server's noise. Every figure is a mean difference of logprobs."""

import math
import statistics
import time
from collections.abc import Iterable

from ...cases.observations import Locus
from ...cases.types import ServerCase
from ..failures import Failure, Kind, Outcome
from .client import Declined, OutOfRequests
from .folders import Generated
from .laws import Law, Prompts, Unsendable, distances, law_of
from .running import RunningServer

# An effect counts, and so does a difference, if it is this many times the noise.
_FAR = 8
# Two answers agree if they are within so many times the noise, or within this share of the adapter's effect.
_NEAR, _SHARE_OF_THE_EFFECT = 2, 1 / 32
# A change of one unit in bfloat16's last place, and what rounding a logit to it can do.
_NUDGE, _LEAST_NOISE = 2.0**-7, 2.0**-8
_FURTHER_PROMPTS = 4
# There one module has a large effect as it is. A noisier model needs a stronger adapter.
_NOISE_OF_A_TINY_MODEL = 2.0**-7
# An effect is made larger until it is this, which is about all that a change of one layer can do.
_LARGE_EFFECT = 1.0
# So often must tokens have met the weights before no effect is a finding.
_USES, _LONG_PROMPT, _MOST_LONG_PROMPTS = 128, 64, 8


def _absent(reason: str) -> Outcome:
    return Outcome("absent", reason=reason)


def _finding(kind: Kind, aspect: str, message: str) -> Outcome:
    return Outcome("finding", [Failure(kind, Locus(aspect=aspect), message)], effective=True)


class LawJudge:
    def __init__(self, server: RunningServer) -> None:
        self.server = server
        # A stronger adapter could overflow float16.
        self._most_gain = 16 if server.is_in_float16 else 64
        started = time.monotonic()
        self.noise = self._measured_noise()
        self.seconds_for_the_noise = time.monotonic() - started

    def _prompts(self, seed: int, numbers: Iterable[int], length: int) -> Prompts:
        return [
            self.server.prompt(seed, str(n), min(length, self.server.traits.most_tokens)) for n in numbers
        ]

    def _measured_noise(self) -> float:
        """What the model makes of a change in its first layer that is as small as a rounding error."""
        server, answers = self.server, []
        dense = [one for one in server.projections if not one.experts] or server.projections
        first = min((one.layer for one in dense if one.layer is not None), default=None)
        paths, prompts = (
            tuple(one.path for one in dense if one.layer == first),
            self._prompts(0, range(3), 16),
        )
        law = Law(server, ServerCase("effect", paths))
        with server.folder.scratch():
            for seed in (1, 2):
                faint = Generated(paths, seed=seed, size=_NUDGE / 4).plain(
                    server.projections, server.traits.shared_outer
                )
                answers.append(law.alone(server.folder.write(faint), 1, prompts))
        # An adapter that gives NaN is for the laws to find.
        measured = statistics.mean([one for one in distances(*answers) if math.isfinite(one)] or [0])
        server.survey.noise = measured
        return max(measured, _LEAST_NOISE)

    def _strengthened(self, law: Law, prompts: Prompts, enough: float) -> tuple[float, float]:
        """The gain at which the adapter has enough of an effect, or else the largest, and that effect."""
        gain = min(law.first_gain(self.noise / _NOISE_OF_A_TINY_MODEL), self._most_gain / 4)
        while True:
            (effect,) = distances(law.alone(None, gain, prompts), law.alone(law.adapter, gain, prompts))
            if effect >= enough or gain >= self._most_gain:
                return gain, effect
            step = 2 ** math.ceil(math.log2(1.5 * enough / max(effect, enough / 8)))
            gain = min(gain * step, self._most_gain)

    def _not_a_number(self, law: Law, gain: float, prompts: Prompts) -> Outcome:
        law.forget()
        base, adapted = (law.alone(adapter, gain, prompts)[0].logprobs for adapter in (None, law.adapter))
        if not self.server.is_in_float16 and math.isfinite(sum(base)) and not math.isfinite(sum(adapted)):
            return _finding("wrong-value", "NaN", "the adapter gives NaN, twice, and the base model does not")
        return _absent("a logprob is NaN")

    def _has_no_effect(self, law: Law, gain: float) -> Outcome:
        """A small effect may be the model's nature. Only none at all, bit for bit, is a finding."""
        length = min(_LONG_PROMPT, self.server.traits.most_tokens)
        needed = math.ceil(_USES / max(law.uses_a_token() * length, 1))
        for prompt in self._prompts(law.case.seed, range(1, 1 + min(needed, _MOST_LONG_PROMPTS)), length):
            adapted, silent = law.pair(gain, [prompt])
            if distances(adapted, silent)[0] >= _FAR * self.noise:
                return Outcome(effective=True)
            if adapted != silent:
                # The two take the same path. If each is the same again, bit for bit, there is no noise between them.
                law.forget()
                is_steady = law.pair(gain, [prompt]) == (adapted, silent)
                return (
                    Outcome(effective=True)
                    if is_steady
                    else _absent("an effect cannot be told from the noise")
                )
        if needed > _MOST_LONG_PROMPTS:
            return _absent("an adapter has no effect, but it is too faint or too few tokens meet it")
        told = (
            f"at {gain:g} times its scale, the logprobs of {needed * length} tokens are the same, bit for bit"
        )
        return _finding("dropped-weights", law.aspect, f"{told}, {law.sides[0]} and {law.sides[1]}")

    def _looked_at_closely(self, law: Law, gain: float, effect: float) -> Outcome:
        """Further prompts, each twice. The second time the scale is nudged, which changes how everything rounds."""
        prompts = self._prompts(law.case.seed, range(1, 1 + _FURTHER_PROMPTS), law.case.tokens)
        first = law.pair(gain, prompts)
        law.forget()
        second = law.pair(gain * (1 + _NUDGE), prompts)
        noises = (distances(first[0], second[0]), law.without_lora(prompts), [self.noise])
        noise = max(map(statistics.mean, noises))
        # Rounding can send one prompt's token to another expert. A fault shows in most prompts, both times.
        gaps = [distances(*first), distances(*second)]
        gap = statistics.median_low(map(min, *gaps))
        if gap > max(_FAR * noise, _SHARE_OF_THE_EFFECT * effect):
            return _finding(
                "wrong-value",
                law.aspect,
                f"the logprobs {law.sides[0]} and {law.sides[1]} differ by {gap:.3g}\n"
                f"the noise is {noise:.2g}, and the adapter's effect {effect:.2g}, at {gain:g} times its scale",
            )
        agrees = statistics.median(map(max, *gaps)) <= max(_NEAR * noise, _SHARE_OF_THE_EFFECT * effect)
        if agrees and effect >= _FAR * noise:
            return Outcome(effective=True)
        return _absent("a difference cannot be told from the noise")

    def _judged(self, case: ServerCase, at_a_glance: bool) -> Outcome:
        law, prompts, far = (
            law_of(self.server, case),
            self._prompts(case.seed, [0], case.tokens),
            _FAR * self.noise,
        )
        enough = (
            far if case.law == "effect" else max(far, min(self.noise / _SHARE_OF_THE_EFFECT, _LARGE_EFFECT))
        )
        gain, effect = self._strengthened(law, prompts, enough)
        if not math.isfinite(effect):
            return self._not_a_number(law, gain, prompts)
        if case.law == "effect":
            return Outcome(effective=True) if effect >= far else self._has_no_effect(law, gain)
        (gap,) = distances(*law.pair(gain, prompts))
        if at_a_glance:
            is_clear = gap > 1.25 * max(far, _SHARE_OF_THE_EFFECT * effect)
            return _finding("wrong-value", law.aspect, "") if is_clear else _absent("it takes a closer look")
        if gap > max(_NEAR * self.noise, _SHARE_OF_THE_EFFECT * effect):
            return self._looked_at_closely(law, gain, effect)
        return (
            Outcome(effective=True) if effect >= far else _absent("an effect cannot be told from the noise")
        )

    def evaluate(self, case: ServerCase, at_a_glance: bool = False) -> Outcome:
        """A finding `at_a_glance` rests on one prompt, and is good only for shrinking."""
        with self.server.folder.scratch():
            try:
                return self._judged(case, at_a_glance)
            except OutOfRequests:
                raise
            except Unsendable as reason:
                return Outcome("error", reason=str(reason))
            except Declined as reason:
                return _absent(str(reason))

    def known_as(self, case: ServerCase) -> list[str]:
        return self.server.record.fitting(law_of(self.server, case).on_paper, self.server.projections)
