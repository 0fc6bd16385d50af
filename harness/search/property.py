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
from .results import COUNTED_AS, Finding, PropertyResult, counting
from .verdicts import Assessment, Diagnosis, Verdicts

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
    # No time goes to what the base has too, and that fails nothing.
    minds_only_the_change: bool = False


def _without_particulars(reason: str) -> str:
    """Takes out names and numbers, so that like reasons fall together."""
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
        self.verdicts, self._effort, self._on_change = verdicts, effort, on_change
        self._evaluator = verdicts.target.evaluator
        self._reducer = reducer or Reducer(verdicts, verdicts.target.known, effort.reductions)
        self._started = self._last_told = time.monotonic()
        # The first reason that a case did not run which is not the environment's.
        self._obstacle: str | None = None
        self._mismatches = 0
        # Cases that are absent, and for which neither the environment nor an odd architecture accounts.
        self._missing = 0
        self._looked_at: set[str] = set()
        # The findings of the property's earlier turns.
        self.earlier: list[Finding] = []

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 2)

    @property
    def _told(self) -> list[Finding]:
        return [*self.earlier, *self.result.findings]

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
        verdicts, version = self.verdicts, self._evaluator.target.version
        return not (verdicts.base or verdicts.floor) and (version is None or version >= PINNED)

    @property
    def _is_stuck(self) -> bool:
        should_run = self._is_unaided or self._evaluator.target.version == PINNED
        return should_run and bool(self._obstacle) and not self.cases_that_ran

    def _fail(self, reason: str, case: Case | None) -> None:
        if self.result.error is None:
            self.result.error, self.result.error_case = reason, case

    def _count(self, case: Case, outcome: Outcome) -> None:
        one = counting(self.result.name, outcome)
        one.reasons = {_without_particulars(reason): 1 for reason in one.reasons}
        one.drift = outcome.drift if outcome.verdict == "pass" else None
        if self._evaluator.device == "cuda":
            one.compiled = {
                hashlib.sha256(text.encode()).hexdigest()[:10] for text in outcome.specialisations
            }
        self.result.absorb(one)
        self._mismatches += outcome.environment_mismatch
        is_accounted_for = outcome.environment_mismatch or isinstance(case, ArchitectureCase)
        self._missing += outcome.verdict == "absent" and not is_accounted_for
        if not (self._obstacle or outcome.environment_mismatch):
            self._obstacle = next(iter(one.reasons), None)

    def skip(self, reason: str) -> None:
        """Counts a case that could not even be made."""
        one = counting(self.result.name, Outcome("absent", reason=reason[:200]))
        one.counts = {"absent": 1}
        self.result.absorb(one)

    def _excuses(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.is_excusable and self._effort.excuse_known

    def _note_obstacles(self, case: Case, assessed: Assessment, is_varied: bool) -> None:
        outcome, lost = assessed.outcome, self.result.lost
        for reason, untested in assessed.lost:
            lost[reason] = lost.get(reason, 0) + 1
            other = "the base" if self.verdicts.base else f"SGLang {PINNED}"
            self._fail(f"{other} runs a case that cannot be tested here: {reason}", untested)
        if is_varied or self._effort.minds_only_the_change:
            # No strategy promises that a varied case can run. If the base runs it, it is lost.
            return
        if outcome.verdict == "error":
            self._fail(outcome.reason, case)
        elif outcome.verdict == "refused" and self._is_unaided and not may_be_refused(case):
            self._fail(f"{PINNED} serves a case that this target refuses: {outcome.reason}", case)

    def _count_as(self, assessed: Assessment) -> None:
        name = COUNTED_AS[assessed.outcome.verdict]
        if not all(map(self._excuses, assessed.diagnoses)):
            name = "failed"
        elif assessed.outcome.failures:
            name = "inherited" if self.verdicts.base else "known"
        self.result.counts[name] = self.result.counts.get(name, 0) + 1

    def _is_reported(self, diagnosis: Diagnosis) -> bool:
        if diagnosis.ids:
            return any(finding.known == diagnosis.ids[0] for finding in self._told)
        # One signature can have several causes. A case that lacks a trait of the smallest one has another.
        return any(
            not finding.known
            and finding.failure.key == diagnosis.failure.key
            and finding.is_excused == self._excuses(diagnosis)
            and traits(finding.case, finding.failure.adapter)
            <= facts(diagnosis.case, diagnosis.failure.adapter)
            for finding in self._told
        )

    def _has_room_for(self, diagnosis: Diagnosis) -> bool:
        """Inherited faults have a count of their own, so that they cannot crowd a regression out."""
        unnamed = [finding for finding in self._told if not finding.known]
        alike = sum(finding.is_excused == self._excuses(diagnosis) for finding in unnamed)
        return alike < self._effort.findings

    def _pursue(self, diagnosis: Diagnosis, pinned: bool) -> None:
        findings, known = self.result.findings, next(iter(diagnosis.ids), None)
        finding = Finding(
            diagnosis.case,
            diagnosis.failure,
            known,
            pinned,
            confirmed=False,
            seconds=self.seconds,
            after_cases=self.result.cases,
            standing=diagnosis.standing,
            on_base=diagnosis.on_base,
            is_excused=self._excuses(diagnosis),
        )
        findings.append(finding)
        self._on_change(self.result)
        # The base has shown it too, in a worker of its own.
        is_beside_the_point = finding.is_allowed and self._effort.minds_only_the_change
        self._reducer.blame_and_reduce(finding, is_small=pinned or is_beside_the_point)
        if any(
            (other.case, other.failure.key) == (finding.case, diagnosis.failure.key)
            for other in findings[:-1]
        ):
            findings.pop()
        elif is_beside_the_point or (known and self.verdicts.target.known.is_pinned(finding.case, known)):
            # An entry's own case fails as it is on record to.
            finding.confirmed = True
        elif not self._reducer.confirm(finding, diagnosis.case):
            findings.pop()
            if not self.verdicts.target.is_race(known):
                self._fail(not_recurring(diagnosis.failure), diagnosis.case)
        self._on_change(self.result)

    def _may_show_a_fix(self, entry: Entry, case: Case) -> bool:
        if self._effort.minds_only_the_change:
            return self.verdicts.target.known.is_pinned(case, entry.id)
        return entry.has_its_cause(case)

    def look_for_fix(self, entry: Entry) -> None:
        if entry.id not in self._looked_at:
            self._looked_at.add(entry.id)
            if fix := self.verdicts.fix_of(entry):
                self.result.fixes.append(fix)

    def run(self, case: Case, pinned: bool = False, is_varied: bool = False) -> Outcome:
        assessed = self.verdicts.assess(case)
        self._count(case, assessed.outcome)
        self._count_as(assessed)
        self._note_obstacles(case, assessed, is_varied)
        self.result.tested = self.result.tested | assessed.tested
        self.result.known_faults |= {name for diagnosis in assessed.diagnoses for name in diagnosis.ids}
        pursued_unnamed = False
        for diagnosis in sorted(assessed.diagnoses, key=self._excuses):
            # A case that two entries explain shows neither alone.
            if len(diagnosis.ids) > 1 or self._is_reported(diagnosis):
                continue
            if diagnosis.ids or (self._has_room_for(diagnosis) and not pursued_unnamed):
                pursued_unnamed |= not diagnosis.ids
                self._pursue(diagnosis, pinned and diagnosis.case == case)
        if self.verdicts.base or assessed.outcome.failures:
            for entry in self.verdicts.entries:
                if entry.id not in self._looked_at and self._may_show_a_fix(entry, case):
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
        result.seconds = self.seconds
        ran = self.cases_that_ran
        if is_a_fair_sample and not result.cases:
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
