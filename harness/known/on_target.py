"""Says by experiment which known finding a failure is, and which of them a target has."""

import functools
from collections.abc import Callable, Iterable
from typing import Literal

from ...cases.types import ArchitectureCase, Case
from ..checks.base import Blame
from ..evaluate import Evaluator
from ..failures import Failure, Outcome
from . import Entry, KnownFindings

# Of one pinned case. "untested": it cannot run here.
PinnedStatus = Literal["present", "fails-otherwise", "passes", "refused", "untested"]
# Enough for a case, its controls and the cases that isolate its causes.
_OUTCOMES_KEPT = 16


def controlled(case: Case, entries: Iterable[Entry]) -> Case:
    """Takes away each entry's cause, as far as it has a control that suits the case."""
    for entry in entries:
        if entry.has_a_control and entry.has_its_cause(case):
            case = entry.without_its_cause(case) or case
    return case


class KnownOnTarget:
    """An entry none of whose pinned cases fails on the target names nothing there."""

    def __init__(self, known: KnownFindings, evaluator: Evaluator) -> None:
        self.known, self.evaluator = known, evaluator
        self.entries = [entry for entry in known.entries if entry.applies_to(evaluator.target.version)]
        self.before_run: Callable[[Case], None] = lambda _: None
        self.as_run: Callable[[Case], Case] = lambda case: case
        self.is_due_to_lora: Blame = self._has_a_control_on_record
        self._recent = functools.lru_cache(_OUTCOMES_KEPT)(self.run)
        # A pinned case is asked for again and again: as a test, as a witness, and to see if its fault is there.
        self._pinned = {case for cases in known.pinned.values() for case in cases}
        self._of_pinned = functools.cache(self.run)
        self._statuses: dict[tuple[str, Case], PinnedStatus] = {}

    def _has_a_control_on_record(self, case: Case, outcome: Outcome) -> bool:
        """An entry's control is tried in any case, and says more than an engine without LoRA would."""
        if isinstance(case, ArchitectureCase) and not case.kind.allocates_only:
            # Many a twin is wrong without LoRA too.
            return False
        entries = [entry for entry in self.entries if entry.has_a_control]
        return bool(outcome.failures) and all(
            any(e.covers(case, f) for e in entries) for f in outcome.failures
        )

    def run(self, case: Case, fresh: bool = False, sped_up: bool = False) -> Outcome:
        self.before_run(case)
        return self.evaluator.evaluate(self.as_run(case), fresh, sped_up, self.is_due_to_lora)

    def outcome(self, case: Case) -> Outcome:
        """Like `run`, but remembers the pinned cases and the last few others."""
        return (self._of_pinned if case in self._pinned else self._recent)(case)

    def is_race(self, name: str | None) -> bool:
        """If so, a case that passes says nothing about the entry."""
        racing = {entry.id for entry in self.known.entries if entry.race}
        return self.evaluator.device == "cuda" and name in racing

    def status_of(self, entry: Entry, case: Case) -> PinnedStatus:
        if (entry.id, case) not in self._statuses:
            outcome, status = self.outcome(case), "passes"
            if self.is_race(entry.id) or any(entry.resembles(case, found) for found in outcome.faults):
                status = "present"
            elif outcome.failures:
                status = "fails-otherwise"
            elif outcome.verdict in ("absent", "error"):
                status = "untested"
            elif outcome.refusal:
                status = "refused"
            self._statuses[entry.id, case] = status  # type: ignore[assignment]
        return self._statuses[entry.id, case]

    def state(self, entry: Entry) -> Literal["present", "fixed", "untested"]:
        statuses = set()
        for case in self.known.pinned[entry.id]:
            if (status := self.status_of(entry, case)) == "present":
                return "present"
            statuses.add(status)
        return "fixed" if statuses & {"passes", "refused"} else "untested"

    def causes(self, case: Case, entries: Iterable[Entry] | None = None) -> list[Entry]:
        """The entries that this target has, and whose condition the case meets."""
        met = [entry for entry in (self.entries if entries is None else entries) if entry.has_its_cause(case)]
        return [entry for entry in met if self.state(entry) == "present"]

    def _goes_without(self, causes: list[Entry], case: Case, found: Failure) -> bool | None:
        """Whether the failure goes when these causes do. None if the experiment cannot be made."""
        control = controlled(case, causes)
        if control == case:
            return None
        outcome = self.outcome(control)
        is_refused_again = found.kind == "refusal" and outcome.refusal and outcome.refusal.key == found.key
        if outcome.verdict not in ("pass", "finding") and not is_refused_again:
            return None
        return not any((other.key, other.adapter) == (found.key, found.adapter) for other in outcome.faults)

    def _needs_several_controls(
        self, alike: list[Entry], causes: list[Entry], case: Case, found: Failure
    ) -> bool:
        """Two causes may spoil the same output, so that neither control mends it alone."""
        if len(alike) > 1 and self._goes_without(alike, case, found):
            return True
        others = [entry for entry in causes if entry not in alike]
        return bool(self._goes_without(causes, case, found)) and not self._goes_without(others, case, found)

    def naming(self, case: Case, found: Failure, causes: list[Entry]) -> list[str]:
        """The ids of those `causes` that the failure belongs to."""
        alike = [entry for entry in causes if entry.resembles(case, found)]
        verdicts = {entry: self._goes_without([entry], case, found) for entry in alike}
        named = [e for e in alike if (e.covers(case, found) if verdicts[e] is None else verdicts[e])]
        if alike and not named and self._needs_several_controls(alike, causes, case, found):
            named = [entry for entry in alike if entry.has_a_control]
        # Entries that share a control are told apart by their signatures.
        return [entry.id for entry in [e for e in named if e.covers(case, found)] or named]

    def ids(self, case: Case, found: Failure) -> list[str]:
        return self.naming(case, found, self.causes(case))
