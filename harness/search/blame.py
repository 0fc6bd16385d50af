"""Finds the changed function behind a regression, by running its case with that function as the base has it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ..change import Change
from ..evaluate import Evaluator
from ..failures import Outcome
from ..workers.messages import Swap
from .results import MOST_SUSPECTS, Finding

# Each try of a history starts an engine.
_MOST_ENGINES = 6


class Blamer:
    def __init__(
        self, change: Change, target: Evaluator, base: Path, earlier: Callable[[], Iterable[Finding]]
    ) -> None:
        """`earlier` gives the findings of the whole run so far."""
        self._change, self._target, self._base, self._earlier = change, target, base, earlier

    def changed(self, outcome: Outcome) -> list[int]:
        return sorted(outcome.reached & self._change.changed)

    def _places(self, statements: Iterable[int]) -> list[str]:
        return sorted({self._change.statements[number].place for number in statements})

    def runs_a_suspect(self, finding: Finding, outcome: Outcome) -> bool:
        return not finding.suspects or not set(finding.suspects).isdisjoint(
            self._places(self.changed(outcome))
        )

    def _is_mended_by_undoing(self, finding: Finding, place: str) -> bool:
        file, _, function = place.partition(":")
        outcome = self._target.with_swap(finding.case, Swap(file, function, self._base / "sglang" / file))
        return bool(outcome and outcome.verdict == "pass")

    def suspects(self, finding: Finding) -> list[str]:
        """The functions whose undoing mends the case. If none does alone, all the changed ones that it ran."""
        ran = self._places(finding.statements)
        if not 1 < len(ran) <= (_MOST_ENGINES if finding.case.kind.starts_engine else MOST_SUSPECTS):
            return ran
        return [place for place in ran if self._is_mended_by_undoing(finding, place)] or ran

    def has_a_smaller_case(self, finding: Finding) -> bool:
        """Whether the fault has been shrunk already, in a case that is no slower."""
        return any(
            other.confirmed and other.shares_a_fault_with(finding) and other.weight[0] <= finding.weight[0]
            for other in self._earlier()
        )
