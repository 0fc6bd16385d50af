"""Makes a finding small, and confirms it in a fresh worker."""

from collections.abc import Callable

from ...cases import smaller
from ...cases.facts import facts
from ...cases.sites import targeted_sites
from ...cases.types import Case, ServingCase
from ...models.sites import Site
from ..failures import Failure, Outcome
from ..known.on_target import KnownOnTarget
from .results import Finding

# Each try at a smaller hang waits for the hang, and each try at a far slot builds a huge pool.
_SLOW_REDUCTIONS = 3
_PAPER_REDUCTIONS = 300


def _sites_at(case: Case, found: Failure) -> list[Site]:
    """The targeted sites that a failure is at."""
    sites = targeted_sites(case) if isinstance(case, ServingCase) else ()
    return [site for site in sites if site.goes_by(found.locus.site)]


class Reducer:
    def __init__(
        self, evaluate: Callable[[Case, bool], Outcome], on_target: KnownOnTarget, reductions: int
    ) -> None:
        self._evaluate, self._on_target, self._reductions = evaluate, on_target, reductions

    def _moves_to(self, finding: Finding, case: Case, fresh: bool = False) -> bool:
        """Takes the case if it shows the same fault. A known one must show alone, and a new one stay new."""
        for other in self._evaluate(case, fresh).failures:
            if other.key == finding.failure.key:
                ids = self._on_target.ids(case, other)
                unchanged = ids == [finding.known] if finding.known else not ids
                if unchanged or (fresh and finding.known in ids):
                    finding.case, finding.failure = case, other
                    return True
        return False

    def _keeps_the_cause(self, finding: Finding, case: Case) -> bool:
        found = finding.failure
        if not finding.known:
            return True
        has_the_site = bool(_sites_at(case, found)) or not _sites_at(finding.case, found)
        return has_the_site and self._on_target.might_explain(finding.known, case, found)

    def reduce(self, finding: Finding) -> None:
        def on_paper(case: Case) -> bool:
            return self._keeps_the_cause(finding, case)

        # An entry says what its fault needs. So a case can shrink on paper first, and run only once.
        if finding.known and self._moves_to(
            finding, smaller.reduce(finding.case, on_paper, _PAPER_REDUCTIONS)
        ):
            return
        is_slow = finding.failure.kind == "hang" or "far-slot" in facts(finding.case)
        budget = min(self._reductions, _SLOW_REDUCTIONS) if is_slow else self._reductions
        smaller.reduce(
            finding.case, lambda case: self._moves_to(finding, case), budget, worth_trying=on_paper
        )

    def confirm(self, finding: Finding, original: Case) -> bool:
        attempts = dict.fromkeys((finding.case, original))
        finding.confirmed = any(self._moves_to(finding, case, fresh=True) for case in attempts)
        return finding.confirmed
