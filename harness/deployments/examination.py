"""Runs the trials for each adapter, and gathers what came of them."""

from collections.abc import Callable
from dataclasses import dataclass

from ...cases.types import Case
from ..evaluate import Evaluator
from ..failures import OTHER_TENSORS, Failure, Outcome, not_recurring
from ..known import KnownFindings
from ..known.on_target import KnownOnTarget
from ..search.reducer import Reducer
from ..search.results import Finding, PropertyResult, of_one_case
from ..search.verdicts import Verdicts
from .ledger import Ledger, Line
from .trials import Planner, Trial
from .views import GivenAdapter

_REDUCTIONS = 16
_TOGETHER, _MOST_TOGETHER = "all adapters", 4


@dataclass(frozen=True)
class Sighting:
    """A finding, with what it looked like before it was made small."""

    subject: str
    trial: str
    # The first sight in each kind of check, such as the values and the true sizes.
    seen: dict[str, Failure]
    finding: Finding


class Examination:
    def __init__(
        self,
        planner: Planner,
        judge: Evaluator,
        known: KnownFindings,
        show: Callable[[str, PropertyResult], None],
    ) -> None:
        self._planner, self._judge, self._show = planner, judge, show
        self._on_target = KnownOnTarget(known, judge)
        self._reducer = Reducer(Verdicts(self._on_target), known, _REDUCTIONS)
        self._settled: dict[object, Finding] = {}
        self.results: list[PropertyResult] = []
        self.sightings: dict[tuple[str, object], Sighting] = {}

    def _settle(self, case: Case, found: Failure, known: str | None) -> Finding | None:
        if (fault := known or found.key) not in self._settled:
            finding = Finding(case, found, known, standing="known" if known else "new")
            self._reducer.reduce(finding)
            if not self._reducer.confirm(finding, case):
                return None
            self._settled[fault] = finding
        return self._settled[fault]

    def _record(self, subject: str, trial: Trial, outcome: Outcome) -> Outcome:
        if outcome.verdict == "pass" and not outcome.effective:
            outcome.verdict, outcome.reason = (
                "error",
                "the adapter's effect is too small to tell from rounding",
            )
        result = of_one_case(f"{subject}: {trial.name}", trial.case, outcome, lambda _: None)
        result.findings, result.environment = [], self._judge.environment()
        for found in outcome.failures:
            known = next(iter(self._on_target.ids(trial.case, found)), None)
            finding = self._settle(trial.case, found, known)
            if finding is None:
                result.error, result.error_case = not_recurring(found), trial.case
            else:
                sighting = self.sightings.setdefault(
                    (subject, known or found.key), Sighting(subject, trial.name, {}, finding)
                )
                sighting.seen.setdefault(trial.case.check, found)
            result.findings += [finding] if finding and finding not in result.findings else []
        if outcome.failures and not result.findings:
            result.verdict = "error"
        if not (trial.is_hypothetical and outcome.verdict == "refused"):
            self.results.append(result)
        self._show(trial.name, result)
        return outcome

    def _run(self, subject: str, trial: Trial) -> Outcome:
        return self._record(subject, trial, self._judge.evaluate(trial.case))

    def _look_at_strays(self, given: GivenAdapter, ledger: Ledger) -> None:
        trial = self._planner.strays(given)
        outcome = self._judge.evaluate(trial.case)
        # Their shapes are made up, so only their loss or a refusal says anything.
        outcome.failures = [found for found in outcome.failures if found.locus == OTHER_TENSORS]
        if outcome.verdict in ("pass", "finding") and not outcome.failures:
            outcome.verdict, outcome.reason = (
                "error",
                "SGLang takes them up, and the reference has no such module",
            )
        ledger.enter_strays(self._record(given.name, trial, outcome))

    def examine(self, given: GivenAdapter) -> list[Line]:
        ledger, loads = Ledger(given), bool(given.views)
        for index, view in enumerate(given.views):
            early = [self._run(given.name, trial) for trial in self._planner.at_startup(view)]
            late = None
            if loads := early[0].verdict in ("pass", "finding"):
                early += [self._run(given.name, trial) for trial in self._planner.pool(view)]
                trial = self._planner.late(view)
                late = self._run(given.name, trial)
                late = None if trial.is_hypothetical and late.verdict == "refused" else late
            ledger.enter(index, early, late)
        if given.strays and loads:
            self._look_at_strays(given, ledger)
        elif given.strays and given.views and early[0].verdict == "refused":
            ledger.enter_strays(early[0])
        return ledger.lines()

    def examine_together(self, adapters: list[GivenAdapter]) -> None:
        views = [given.views[0] for given in adapters if given.views]
        for start in range(0, len(views) - 1, _MOST_TOGETHER - 1):
            self._run(_TOGETHER, self._planner.at_startup(*views[start : start + _MOST_TOGETHER])[0])
        alone = {fault for subject, fault in self.sightings if subject != _TOGETHER}
        for fault in alone:
            self.sightings.pop((_TOGETHER, fault), None)
