"""Runs the trials of one launch, and gathers what came of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ...cases import launch_controls
from ...cases.launches import flag
from ...cases.observations import Wrapper
from ..failures import Outcome, not_recurring
from ..known.on_target import controlled
from ..search.reducer import Reducer
from ..search.results import Finding, PropertyResult, of_one_case
from ..search.verdicts import Diagnosis, Verdicts
from . import tensor_statuses, trials
from .tensor_statuses import TensorStatuses
from .trials import Planner, Trial

_REDUCTIONS = 6
# Takes a trial's name as it starts, and yields what to tell its result.
OnTrial = Callable[[str], AbstractContextManager[Callable[[PropertyResult], None]]]


@dataclass(frozen=True)
class Fault:
    """A finding, with what it looked like before it was made small."""

    trial: Trial
    diagnosis: Diagnosis
    finding: Finding

    @property
    def subject(self) -> str:
        index, subjects = self.diagnosis.failure.adapter, self.trial.subjects
        is_its_own = len(self.diagnosis.case.adapters) == len(subjects) and index is not None and index >= 0  # type: ignore[union-attr]
        chosen = subjects[index : index + 1] if is_its_own and index is not None else subjects
        return ", ".join(dict.fromkeys(given.name for alike in chosen for given in alike))


def _is_cut_short(outcome: Outcome) -> bool:
    return any(found.is_stop or found.kind == "refusal" for found in outcome.faults)


class Examination:
    def __init__(self, planner: Planner, verdicts: Verdicts, progress: OnTrial) -> None:
        self.planner, self._verdicts, self._progress = planner, verdicts, progress
        self.results: list[PropertyResult] = []
        self.faults: dict[object, Fault] = {}
        # The trials that did not pass.
        self.setbacks: list[tuple[Trial, Outcome]] = []
        self.statuses = {given.name: TensorStatuses(given) for given in planner.files.adapters}
        # What SGLang has made of the flags, and the trial that the values were first compared in.
        self.resolved: dict[str, Any] = {}
        self.main: Trial | None = None
        # The start-up that stands for the launch, and what it has wrapped.
        self.started: Trial | None = None
        self.wrappers: list[Wrapper] = []
        # Differences from the launch on which the verdict may hang.
        self.doubts: list[str] = []

    def _settled(self, diagnosis: Diagnosis) -> Finding | None:
        """A known fault has been confirmed by its control."""
        finding = Finding(
            diagnosis.case, diagnosis.failure, next(iter(diagnosis.ids), None), standing=diagnosis.standing
        )
        if finding.known:
            return finding
        reducer = Reducer(self._verdicts, self._verdicts.target.known, _REDUCTIONS)
        reducer.reduce(finding)
        return finding if reducer.confirm(finding, diagnosis.case) else None

    def _note(
        self, trial: Trial, diagnosis: Diagnosis, faults: dict[object, Fault], result: PropertyResult
    ) -> None:
        identity = (
            diagnosis.ids or diagnosis.failure.key,
            Fault(trial, diagnosis, Finding(diagnosis.case, diagnosis.failure)).subject,
        )
        if identity in faults:
            return
        if finding := self._settled(diagnosis):
            faults[identity] = Fault(trial, diagnosis, finding)
            result.findings.append(finding)
        else:
            result.verdict = "error"
            result.error = not_recurring(diagnosis.failure)
            result.error_case = diagnosis.case

    def _run(self, trial: Trial, faults: dict[object, Fault]) -> tuple[Outcome, PropertyResult]:
        with self._progress(trial.name) as tell:
            assessment = self._verdicts.assess(trial.case)
            outcome = assessment.outcome
            result = of_one_case(trial.name, trial.case, outcome, lambda _: None)
            result.findings, result.environment = [], self._verdicts.target.evaluator.environment()
            # The case's own come last, and say more than those of its controls.
            for diagnosis in reversed(assessment.diagnoses):
                self._note(trial, diagnosis, faults, result)
            tell(result)
        return outcome, result

    def _count(self, trial: Trial, outcome: Outcome, result: PropertyResult) -> None:
        self.results.append(result)
        if outcome.verdict != "pass":
            self.setbacks.append((trial, outcome))

    def _outcome(self, name: str, case: Any) -> Outcome:
        with self._progress(name) as tell:
            outcome = self._verdicts.target.outcome(case)
            tell(of_one_case(name, case, outcome, lambda _: None))
        return outcome

    def _module_by_module(self, trial: Trial, index: int) -> dict[str, str]:
        """Wrong logprobs do not say which tensors are to blame. So each module becomes an adapter of its own."""
        case, found = launch_controls.taken_apart(trial.case, index), dict[str, str]()
        if len(case.adapters) > 1:
            outcome = self._outcome(f"{trial.subjects[index][0].name}, one module at a time", case)
            for position, part in enumerate(case.adapters):
                found |= tensor_statuses.statuses(part, position, outcome)
        return found if {tensor_statuses.WRONG, "dropped"} & {*found.values()} else {}

    def _enter(self, trial: Trial, outcome: Outcome) -> None:
        is_cut_short = _is_cut_short(outcome)
        if is_cut_short and len(trial.subjects) > 1 and trial.subjects[0][0].folder:
            for alone in map(trial.of_one, range(len(trial.subjects))):
                self._enter(alone, self._outcome(alone.name, alone.case))
            return
        for index, alike in enumerate(trial.subjects):
            statuses = tensor_statuses.statuses(trial.case.adapters[index], index, outcome)
            if tensor_statuses.WRONG in statuses.values() and alike[0].folder:
                statuses |= self._module_by_module(trial, index)
            for given in alike:
                if is_cut_short:
                    self.statuses[given.name].enter_for_all(next(iter(statuses.values())))
                elif not trial.is_start_up:
                    self.statuses[given.name].enter(trial.view, statuses)

    def _hides_a_module(self, trial: Trial, outcome: Outcome) -> bool:
        every = (
            tensor_statuses.statuses(adapter, index, outcome)
            for index, adapter in enumerate(trial.case.adapters)
        )
        return outcome.verdict == "pass" and any(
            tensor_statuses.UNSEEN in statuses.values() for statuses in every
        )

    def _compare_values(self, candidates: Iterator[Trial]) -> None:
        for trial in candidates:
            outcome, result = self._run(trial, self.faults)
            if outcome.verdict != "absent":
                break
        if self._hides_a_module(trial, outcome) and flag(trial.case, "dtype") == "bfloat16":
            finer = trials.in_float16(trial)
            second = self._run(finer, self.faults)
            if second[0].verdict in ("pass", "finding"):
                self._count(trial, outcome, result)
                self.main, trial, (outcome, result) = self.main or trial, finer, second
        self.main = self.main or trial
        self._count(trial, outcome, result)
        self._enter(trial, outcome)

    def _start_up(self) -> tuple[Trial, Outcome, PropertyResult]:
        trial = self.planner.start_up()
        outcome, result = self._run(trial, self.faults)
        self.resolved, obstacle = outcome.resolved, outcome.reason
        for plainer in self.planner.plainer_start_ups(self.resolved):
            if outcome.verdict in ("absent", "error"):
                trial, (outcome, result) = plainer, self._run(plainer, self.faults)
        self.resolved = self.resolved or outcome.resolved
        if not trial.is_decisive:
            self.doubts.append(f"the launch cannot be built here as it is: {obstacle}")
        return trial, outcome, result

    def _with_its_flags_mended(self, trial: Trial) -> Outcome | None:
        """A start-up that fails for its MoE runner must not hide what the values would show."""
        target = self._verdicts.target
        causes = [entry for entry in target.causes(trial.case) if entry.control == "automatic-moe-runner"]
        outcome = target.outcome(controlled(trial.case, causes))
        return outcome if outcome.verdict == "pass" else None

    def examine(self) -> None:
        trial, outcome, result = self._start_up()
        self.started = trial
        self._count(trial, outcome, result)
        if _is_cut_short(outcome):
            outcome = self._with_its_flags_mended(trial) or outcome
        self.wrappers = outcome.wrappers
        if _is_cut_short(outcome):
            self._enter(trial, outcome)
        elif self.resolved:
            for view in range(max(len(given.carried.views) for given in self.planner.files.adapters)):
                self._compare_values(self.planner.values(self.resolved, view))

    def on_other_paths(self) -> Iterator[tuple[str, list[Fault], Outcome]]:
        """What would go wrong if the server were used otherwise. It does not count against the launch."""
        if not self.main or self.setbacks:
            return
        paths = {
            "a load into the running server": trials.by_other_paths,
            "a weight update": trials.after_an_update,
        }
        for path, vary in paths.items():
            faults: dict[object, Fault] = {}
            outcome, _ = self._run(vary(self.main), faults)
            yield path, list(faults.values()), outcome

    @property
    def unchecked(self) -> int:
        lines = (line for own in self.statuses.values() for line in own.lines())
        return sum(line.tensors for line in lines if line.status.startswith(tensor_statuses.NOT_CHECKED))
