"""Which known findings hold on one target."""

from msgspec.structs import replace

from ...cases.types import Case
from ..evaluate import Evaluator
from ..failures import Failure
from . import Entry, KnownFindings


class KnownOnTarget:
    """The known findings that hold on this target. An entry whose pinned cases all pass excuses nothing."""

    def __init__(self, known: KnownFindings, evaluator: Evaluator) -> None:
        self.known, self._evaluator = known, evaluator
        self._states: dict[str, str] = {}

    def state(self, entry: Entry) -> str:
        """ "present", "fixed", or "untested" if no pinned case can run here."""
        if self.is_race(entry.id):
            return "present"
        if entry.id not in self._states:
            state = "untested"
            for case in self.known.pinned[entry.id]:
                outcome = self._evaluator.evaluate(case)
                if any(entry.covers(case, found) for found in outcome.failures):
                    state = "present"
                    break
                # A case that another fault cut short says nothing about this one.
                ran_through = not any(found.is_stop for found in outcome.failures)
                state = "fixed" if ran_through and outcome.verdict not in ("absent", "error") else state
            self._states[entry.id] = state
        return self._states[entry.id]

    def is_race(self, name: str | None) -> bool:
        """If so, a case that passes says nothing about the entry."""
        racing = {entry.id for entry in self.known.entries if entry.race}
        return self._evaluator.device == "cuda" and name in racing

    def ids(self, case: Case, found: Failure) -> list[str]:
        entries = self.known.explaining(case, found, self._evaluator.target.version)
        return [entry.id for entry in entries if self.state(entry) == "present"]

    def might_explain(self, name: str, case: Case, found: Failure) -> bool:
        """Whether the entry would cover this failure in that case, whichever of its adapters it were about."""
        entry = next(entry for entry in self.known.entries if entry.id == name)
        return entry.covers(case, replace(found, adapter=None))

    def fixed(self) -> list[str]:
        return sorted(name for name, state in self._states.items() if state == "fixed")
