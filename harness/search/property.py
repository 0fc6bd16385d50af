"""Runs one property's cases, and turns what goes wrong into small, confirmed findings."""

import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...cases.facts import facts, traits
from ...cases.refusals import may_be_refused
from ...cases.types import ArchitectureCase, Case
from ..failures import Outcome, not_recurring
from ..known import Entry
from ..targets import PINNED
from .reducer import Reducer
from .results import COUNTED_AS, Finding, PropertyResult
from .verdicts import Assessment, Sighting, Verdicts

# A property is vacuous if less than this share of the cases that ran could have failed.
_LEAST_EFFECTIVE = 0.25
# Fewer cases may all ask for the base model, or all be declined, by chance.
FEWEST_TO_JUDGE = 8
_SECONDS_BETWEEN_COUNTS = 5


@dataclass(frozen=True)
class Effort:
    # Runs spent on making one finding smaller.
    reductions: int = 200
    # New findings that one property reports. Further failing cases are counted.
    findings: int = 12
    stop_at_first: bool = False
    # Known and inherited failures do not fail the property.
    excuse_known: bool = True


def _without_particulars(reason: str) -> str:
    """Without names and numbers, like reasons fall together."""
    return re.sub(r"(?<![\w.])\d+(?![\w.])|'[a-z]-\d+'|\[.*", "_", reason)[:200]


class Search:
    def __init__(
        self,
        result: PropertyResult,
        verdicts: Verdicts,
        effort: Effort,
        reducer: Reducer | None = None,
        on_change: Callable[[PropertyResult], None] = lambda _: None,
    ) -> None:
        self.result = result
        self._verdicts, self._effort, self._on_change = verdicts, effort, on_change
        self._evaluator = verdicts.target.evaluator
        self._reducer = reducer or Reducer(verdicts, verdicts.target.known, effort.reductions)
        self._started = self._last_told = time.monotonic()
        # The first reason that a case did not run which is not the environment's.
        self._obstacle: str | None = None
        self._mismatches = 0
        # Cases that are absent, and for which neither the environment nor an odd architecture accounts.
        self._missing = 0
        self._looked_at: set[str] = set()

    @property
    def finished(self) -> bool:
        """Whether more cases would only cost time."""
        return any(
            finding.takes_a_wait or (self._effort.stop_at_first and not finding.is_allowed)
            for finding in self.result.findings
            if not finding.known
        )

    @property
    def cases_that_ran(self) -> int:
        return sum(self.result.outcomes.get(verdict, 0) for verdict in ("pass", "finding"))

    @property
    def may_be_unlucky(self) -> bool:
        """No case could have failed where some should, and they are too few to tell why."""
        is_in_doubt = self._is_stuck or (self.cases_that_ran and not self.result.effective)
        return bool(is_in_doubt) and self.result.cases < FEWEST_TO_JUDGE

    @property
    def _is_unaided(self) -> bool:
        """The target should run what the pinned release does, and no other tree is there to be asked."""
        verdicts, version = self._verdicts, self._evaluator.target.version
        return not (verdicts.base or verdicts.floor) and (version is None or version >= PINNED)

    @property
    def _is_stuck(self) -> bool:
        should_run = self._is_unaided or self._evaluator.target.version == PINNED
        return should_run and bool(self._obstacle) and not self.cases_that_ran

    def _fail(self, reason: str, case: Case | None) -> None:
        if self.result.error is None:
            self.result.error, self.result.error_case = reason, case

    def _count(self, case: Case, outcome: Outcome) -> None:
        result = self.result
        result.cases += 1
        result.kernel_cases += bool(outcome.launches)
        result.graph_replays += outcome.graph_replays
        result.effective += outcome.effective or outcome.verdict == "finding"
        result.outcomes[outcome.verdict] = result.outcomes.get(outcome.verdict, 0) + 1
        result.stand_ins |= outcome.stand_ins
        self._mismatches += outcome.environment_mismatch
        is_accounted_for = outcome.environment_mismatch or isinstance(case, ArchitectureCase)
        self._missing += outcome.verdict == "absent" and not is_accounted_for
        if self._evaluator.device == "cuda":
            result.compiled |= {
                hashlib.sha256(text.encode()).hexdigest()[:10] for text in outcome.specialisations
            }
        if outcome.drift and outcome.verdict == "pass":
            result.drift = outcome.drift + result.drift if result.drift else outcome.drift
        if outcome.reason:
            reason = _without_particulars(outcome.reason)
            result.reasons[reason] = result.reasons.get(reason, 0) + 1
            if not (self._obstacle or outcome.environment_mismatch):
                self._obstacle = reason

    def skip(self, reason: str) -> None:
        """Counts a case that could not even be made."""
        self.result.cases += 1
        for counts, name in (
            (self.result.outcomes, "absent"),
            (self.result.counts, "absent"),
            (self.result.reasons, reason[:200]),
        ):
            counts[name] = counts.get(name, 0) + 1

    def _excuses(self, seen: Sighting) -> bool:
        return seen.is_excusable and self._effort.excuse_known

    def _note_obstacles(self, case: Case, assessed: Assessment) -> None:
        outcome, lost = assessed.outcome, self.result.lost
        for reason, untested in assessed.lost:
            lost[reason] = lost.get(reason, 0) + 1
            other = "the base" if self._verdicts.base else f"SGLang {PINNED}"
            self._fail(f"{other} runs a case that cannot be tested here: {reason}", untested)
        if outcome.verdict == "error":
            self._fail(outcome.reason, case)
        elif outcome.verdict == "refused" and self._is_unaided and not may_be_refused(case):
            self._fail(f"{PINNED} serves a case that this target refuses: {outcome.reason}", case)

    def _count_as(self, assessed: Assessment) -> None:
        name = COUNTED_AS[assessed.outcome.verdict]
        if not all(map(self._excuses, assessed.sightings)):
            name = "failed"
        elif assessed.outcome.failures:
            name = "inherited" if self._verdicts.base else "known"
        self.result.counts[name] = self.result.counts.get(name, 0) + 1

    def _is_reported(self, seen: Sighting) -> bool:
        if seen.ids:
            return any(finding.known == seen.ids[0] for finding in self.result.findings)
        # One signature can have several causes. A case that lacks a trait of the smallest one has another.
        return any(
            not finding.known
            and finding.failure.key == seen.failure.key
            and finding.is_excused == self._excuses(seen)
            and traits(finding.case, finding.failure.adapter) <= facts(seen.case, seen.failure.adapter)
            for finding in self.result.findings
        )

    def _has_room_for(self, seen: Sighting) -> bool:
        """Inherited faults have a count of their own, so that they cannot crowd a regression out."""
        unnamed = [finding for finding in self.result.findings if not finding.known]
        alike = sum(finding.is_excused == self._excuses(seen) for finding in unnamed)
        return alike < self._effort.findings

    def _pursue(self, seen: Sighting, pinned: bool) -> None:
        findings, known = self.result.findings, next(iter(seen.ids), None)
        finding = Finding(
            seen.case,
            seen.failure,
            known,
            pinned,
            confirmed=False,
            seconds=round(time.monotonic() - self._started, 2),
            after_cases=self.result.cases,
            standing=seen.standing,
            on_base=seen.on_base,
            is_excused=self._excuses(seen),
        )
        findings.append(finding)
        self._on_change(self.result)
        if not pinned:
            self._reducer.reduce(finding)
        if any(
            (other.case, other.failure.key) == (finding.case, seen.failure.key) for other in findings[:-1]
        ):
            findings.pop()
        elif known and self._verdicts.target.known.is_pinned(finding.case, known):
            # The entry's own case fails as it is on record to.
            finding.confirmed = True
        elif not self._reducer.confirm(finding, seen.case):
            findings.pop()
            if not self._verdicts.target.is_race(known):
                self._fail(not_recurring(seen.failure), seen.case)
        self._on_change(self.result)

    def look_for_fix(self, entry: Entry) -> None:
        if entry.id not in self._looked_at:
            self._looked_at.add(entry.id)
            if fix := self._verdicts.fix_of(entry):
                self.result.fixes.append(fix)

    def run(self, case: Case, pinned: bool = False) -> Outcome:
        assessed = self._verdicts.assess(case)
        self._count(case, assessed.outcome)
        self._count_as(assessed)
        self._note_obstacles(case, assessed)
        self.result.known_faults |= {name for seen in assessed.sightings for name in seen.ids}
        pursued_unnamed = False
        for seen in sorted(assessed.sightings, key=self._excuses):
            # A case that two entries explain shows neither alone.
            if len(seen.ids) > 1 or self._is_reported(seen):
                continue
            if seen.ids or (self._has_room_for(seen) and not pursued_unnamed):
                pursued_unnamed |= not seen.ids
                self._pursue(seen, pinned and seen.case == case)
        if self._verdicts.base or assessed.outcome.failures:
            for entry in self._verdicts.entries:
                if entry.id not in self._looked_at and entry.has_its_cause(case):
                    self.look_for_fix(entry)
        if time.monotonic() - self._last_told > _SECONDS_BETWEEN_COUNTS:
            self._last_told = time.monotonic()
            self._on_change(self.result)
        return assessed.outcome

    def _should_have_run(self) -> bool:
        """A few cases may all be refused by chance, and those that the environment rules out say nothing."""
        declined = self.result.cases - self._mismatches
        some_are_missing = self.result.outcomes.get("absent", 0) > self._mismatches
        return declined >= self._mismatches and (some_are_missing or declined >= FEWEST_TO_JUDGE)

    @property
    def _is_vacuous(self) -> bool:
        ran, effective = self.cases_that_ran, self.result.effective
        return effective < _LEAST_EFFECTIVE * ran and (ran >= FEWEST_TO_JUDGE or not effective)

    def conclude(self, needs_hardware: bool = False, is_a_fair_sample: bool = True) -> PropertyResult:
        result, counts = self.result, self.result.outcomes
        result.seconds = round(time.monotonic() - self._started, 2)
        ran = self.cases_that_ran
        if not result.cases:
            self._fail("no case was run", None)
        elif is_a_fair_sample and self._is_vacuous:
            self._fail(
                f"vacuous: only {result.effective} of {ran} cases have an adapter effect above the bound",
                None,
            )
        elif is_a_fair_sample and self._is_stuck and not needs_hardware and self._should_have_run():
            self._fail(
                f"no case could run, although SGLang {PINNED} runs this property: {self._obstacle}", None
            )
        elif is_a_fair_sample and self._is_unaided and self._missing > max(ran, FEWEST_TO_JUDGE):
            self._fail(f"only {ran} of {result.cases} cases could run: {self._obstacle}", None)
        if any(not finding.is_allowed for finding in result.findings):
            result.verdict = "finding"
        elif result.error:
            result.verdict = "error"
        elif ran:
            result.verdict = "known" if counts.get("finding") else "pass"
        else:
            result.verdict = "refused" if counts.get("refused") else "absent"
        return result
