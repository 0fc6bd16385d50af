"""Runs one property's cases, and turns what goes wrong into small, confirmed findings."""

import hashlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...cases.facts import facts, traits
from ...cases.refusals import may_be_refused
from ...cases.types import Case
from ..evaluate import Evaluator
from ..failures import Failure, Outcome, not_recurring
from ..known.on_target import KnownOnTarget
from ..targets import PINNED
from .reducer import Reducer
from .results import Finding, PropertyResult

# A property is vacuous if less than this share of the cases that ran could have failed.
_LEAST_EFFECTIVE = 0.25
# Fewer cases may all ask for the base model by chance.
_FEWEST_TO_JUDGE = 8


@dataclass(frozen=True)
class Effort:
    # Runs spent on making one finding smaller.
    reductions: int = 200
    # New findings that one property reports. Further failing cases are counted.
    findings: int = 12
    stop_at_first: bool = False


class Search:
    def __init__(
        self,
        result: PropertyResult,
        evaluator: Evaluator,
        on_target: KnownOnTarget,
        effort: Effort,
        before_run: Callable[[Case], None] = lambda _: None,
        on_change: Callable[[PropertyResult], None] = lambda _: None,
    ) -> None:
        self.result = result
        self._evaluator, self._on_target, self._effort = evaluator, on_target, effort
        self._before_run, self._on_change = before_run, on_change
        self._reducer = Reducer(self.evaluate, on_target, effort.reductions)
        self._started = time.monotonic()
        # The first reason that a case did not run which is not the environment's.
        self._obstacle: str | None = None

    @property
    def finished(self) -> bool:
        """Whether more cases would only cost time."""
        new = [finding for finding in self.result.findings if not finding.known]
        return any(self._effort.stop_at_first or finding.failure.kind == "hang" for finding in new)

    def evaluate(self, case: Case, fresh: bool = False) -> Outcome:
        self._before_run(case)
        return self._evaluator.evaluate(case, fresh)

    def _fail(self, reason: str, case: Case | None) -> None:
        if self.result.error is None:
            self.result.error, self.result.error_case = reason, case

    def _is_current(self) -> bool:
        """A tree with no version counts as newer than every release."""
        version = self._evaluator.target.version
        return version is None or version >= PINNED

    def _count(self, case: Case, outcome: Outcome) -> None:
        result = self.result
        result.cases += 1
        result.kernel_cases += bool(outcome.launches)
        result.effective += outcome.effective or outcome.verdict == "finding"
        result.outcomes[outcome.verdict] = result.outcomes.get(outcome.verdict, 0) + 1
        result.stand_ins |= outcome.stand_ins
        if self._evaluator.device == "cuda":
            result.compiled |= {
                hashlib.sha256(text.encode()).hexdigest()[:10] for text in outcome.specialisations
            }
        if outcome.drift and outcome.verdict == "pass":
            result.drift = outcome.drift + result.drift if result.drift else outcome.drift
        if outcome.reason:
            # Without names and numbers, like reasons fall together.
            reason = re.sub(r"(?<![\w.])\d+(?![\w.])|'[a-z]-\d+'|\[.*", "_", outcome.reason)[:200]
            result.reasons[reason] = result.reasons.get(reason, 0) + 1
            if not (self._obstacle or outcome.environment_mismatch):
                self._obstacle = reason
        if outcome.verdict == "error":
            self._fail(outcome.reason, case)
        elif outcome.verdict == "refused" and self._is_current() and not may_be_refused(case):
            # Otherwise a change that refuses every adapter would leave the run green.
            self._fail(f"{PINNED} serves a case that this target refuses: {outcome.reason}", case)

    def _is_reported(self, case: Case, found: Failure, known: str | None) -> bool:
        if known:
            return any(finding.known == known for finding in self.result.findings)
        # One signature can have several causes. A case that lacks a trait of the smallest one has another.
        return any(
            not finding.known
            and finding.failure.key == found.key
            and traits(finding.case, finding.failure.adapter) <= facts(case, found.adapter)
            for finding in self.result.findings
        )

    def _pursue(self, case: Case, found: Failure, known: str | None, pinned: bool) -> None:
        findings, elapsed = self.result.findings, round(time.monotonic() - self._started, 2)
        finding = Finding(
            case, found, known, pinned, confirmed=False, seconds=elapsed, after_cases=self.result.cases
        )
        findings.append(finding)
        self._on_change(self.result)
        if not pinned:
            self._reducer.reduce(finding)
        if any((other.case, other.failure.key) == (finding.case, found.key) for other in findings[:-1]):
            findings.pop()
        elif not self._reducer.confirm(finding, case):
            findings.pop()
            if not self._on_target.is_race(known):
                self._fail(not_recurring(found), case)
        self._on_change(self.result)

    def run(self, case: Case, pinned: bool = False) -> Outcome:
        outcome = self.evaluate(case)
        self._count(case, outcome)
        pursued_new = False
        for found in outcome.failures:
            ids = self._on_target.ids(case, found)
            known = ids[0] if ids else None
            # A case that two entries explain shows neither alone.
            if len(ids) > 1 or self._is_reported(case, found, known) or (pursued_new and not known):
                continue
            if known or sum(not finding.known for finding in self.result.findings) < self._effort.findings:
                pursued_new |= not known
                self._pursue(case, found, known, pinned)
        return outcome

    def _should_have_run(self) -> bool:
        """A few cases may all be refused by chance."""
        enough = self.result.outcomes.get("absent") or self.result.cases >= _FEWEST_TO_JUDGE
        return self._evaluator.target.version == PINNED and bool(enough)

    def conclude(self, needs_hardware: bool = False) -> PropertyResult:
        result, counts = self.result, self.result.outcomes
        result.seconds, result.fixed = round(time.monotonic() - self._started, 2), self._on_target.fixed()
        ran = counts.get("pass", 0) + counts.get("finding", 0)
        if not result.cases:
            self._fail("no case was run", None)
        elif ran >= _FEWEST_TO_JUDGE and result.effective < _LEAST_EFFECTIVE * ran:
            self._fail(
                f"vacuous: only {result.effective} of {ran} cases have an adapter effect above the bound",
                None,
            )
        elif not ran and self._obstacle and not needs_hardware and self._should_have_run():
            self._fail(f"no case could run on the pinned release: {self._obstacle}", None)
        if any(not finding.known for finding in result.findings):
            result.verdict = "finding"
        elif result.error:
            result.verdict = "error"
        elif ran:
            result.verdict = "known" if counts.get("finding") else "pass"
        else:
            result.verdict = "refused" if counts.get("refused") else "absent"
        return result
