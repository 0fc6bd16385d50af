"""Makes a finding small, so that its case shows one fault, and confirms it in a fresh worker."""

import contextlib
import time

from msgspec.structs import replace

from ...cases import smaller
from ...cases.facts import facts
from ...cases.refusals import oddities
from ...cases.sites import targeted_sites
from ...cases.types import Case, ServingCase
from ..failures import Failure
from ..known import Entry, KnownFindings
from ..known.on_target import controlled
from .blame import Blamer
from .results import Finding
from .verdicts import Diagnosis, Verdicts

# Each try at a smaller hang waits for the hang, and each try at a far slot builds a huge pool.
_SLOW_REDUCTIONS = 3
# A known fault, or one that the base has too, is not what the run is about.
_EXCUSED_REDUCTIONS = 25
_PAPER_REDUCTIONS = 300
# A finding that fails the run gets this long to shrink, even if the run's time is up.
_SECONDS_OF_GRACE = 20


class _OutOfTime(Exception):
    pass


def _is_at_a_site(case: Case, found: Failure) -> bool:
    sites = targeted_sites(case) if isinstance(case, ServingCase) else ()
    return any(site.goes_by(found.locus.site) for site in sites)


def _stays_the_same(finding: Finding, diagnosis: Diagnosis, fresh: bool) -> bool:
    """A known fault must show alone, and a new one stay new. A changed one may turn out to be a regression."""
    if diagnosis.standing != finding.standing and (finding.standing, diagnosis.standing) != (
        "changed",
        "regression",
    ):
        return False
    if finding.known is None:
        return not diagnosis.ids
    return finding.known in diagnosis.ids if fresh else diagnosis.ids == (finding.known,)


class Reducer:
    def __init__(
        self,
        verdicts: Verdicts,
        on_record: KnownFindings,
        reductions: int,
        deadline: float | None = None,
        blamer: Blamer | None = None,
    ) -> None:
        """A case keeps clear of every fault `on_record`, fixed ones too, so that it can be bisected."""
        self._verdicts, self._entries = verdicts, on_record.entries
        self._pinned = on_record.pinned
        self._reductions, self._deadline = reductions, deadline
        self._blamer = blamer
        # Of the failures that the finding's case has so far.
        self._keys: set[tuple[str, str]] = set()

    def _risks(self, case: Case) -> set[str]:
        """Whatever might make some release fail the case, or refuse it."""
        return {entry.id for entry in self._entries if entry.has_its_cause(case)} | oddities(case)

    def _moves_to(self, finding: Finding, case: Case, fresh: bool = False) -> bool:
        """Takes the case if it shows the same fault, and no failure that the case so far lacks."""
        target = self._verdicts.target
        # The stock interpreter rules out a false alarm from the speed-up, and an excused finding raises none.
        outcome = target.run(case, fresh=True, sped_up=finding.is_allowed) if fresh else target.outcome(case)
        keys: set[tuple[str, str]] = {found.key for found in outcome.faults}
        if not (fresh or keys <= self._keys):
            return False
        if self._blamer and not (fresh or self._blamer.runs_a_suspect(finding, outcome)):
            # It shows another fault of the change, with the same signature.
            return False
        for found in (found for found in outcome.faults if found.key == finding.failure.key):
            diagnosis = self._verdicts.diagnose(case, found, outcome)
            if diagnosis and _stays_the_same(finding, diagnosis, fresh):
                finding.case, finding.failure, self._keys = case, found, keys
                finding.standing, finding.on_base = diagnosis.standing, diagnosis.on_base
                finding.statements = self._blamer.changed(outcome) if self._blamer else []
                return True
        return False

    def _might_show(self, entry: Entry, finding: Finding, case: Case) -> bool:
        """Whether the entry fits the case on paper, whichever of its adapters the failure were about."""
        keeps_site = _is_at_a_site(case, finding.failure) or not _is_at_a_site(finding.case, finding.failure)
        return keeps_site and entry.resembles(case, replace(finding.failure, adapter=None))

    def _reduce(self, finding: Finding) -> None:
        own = next((entry for entry in self._entries if entry.id == finding.known), None)
        end_of_grace = time.monotonic() + (0 if finding.is_allowed else _SECONDS_OF_GRACE)

        def is_worth_trying(case: Case, so_far: Case) -> bool:
            adds_no_risk = self._risks(case) <= self._risks(so_far)
            return adds_no_risk and (own is None or self._might_show(own, finding, case))

        def still_fails(case: Case) -> bool:
            if self._deadline and time.monotonic() > max(self._deadline, end_of_grace):
                raise _OutOfTime
            return self._moves_to(finding, case)

        def take_other_causes_away() -> None:
            for entry in self._entries:
                control = controlled(finding.case, [] if entry is own else [entry])
                if control != finding.case and (own is None or self._might_show(own, finding, control)):
                    still_fails(control)

        if own and finding.is_allowed:
            # The entry has small cases already.
            pinned = (case for case in self._pinned[own.id] if case.kind is finding.case.kind)
            if any(map(still_fails, pinned)):
                return
        if finding.is_allowed and finding.case.kind.starts_engine:
            # An excused fault is not worth many engines.
            return
        take_other_causes_away()
        if own:
            # An entry says what its fault needs. So a case can shrink on paper first, and run only once.
            reached = [finding.case]

            def on_paper(case: Case) -> bool:
                if worth_it := is_worth_trying(case, reached[-1]):
                    reached.append(case)
                return worth_it

            if still_fails(smaller.reduce(finding.case, on_paper, _PAPER_REDUCTIONS)):
                return
        budget = self._reductions
        if finding.takes_a_wait or {"far-slot", "far-token", "far-expert"} & facts(finding.case):
            budget = min(budget, _SLOW_REDUCTIONS)
        elif finding.is_allowed:
            budget = min(budget, _EXCUSED_REDUCTIONS)
        smaller.reduce(finding.case, still_fails, budget, lambda case: is_worth_trying(case, finding.case))

    def reduce(self, finding: Finding) -> None:
        self._keys = {found.key for found in self._verdicts.target.outcome(finding.case).faults}
        with contextlib.suppress(_OutOfTime):
            self._reduce(finding)

    def blame_and_reduce(self, finding: Finding, is_small: bool) -> None:
        """Only the first finding of a fault is worth shrinking, and its blame tells whether it is the first."""
        blamer = None if finding.is_allowed else self._blamer
        if blamer:
            finding.statements = blamer.changed(self._verdicts.target.outcome(finding.case))
            finding.suspects, before = blamer.suspects(finding), finding.statements
        if not (is_small or (blamer and blamer.has_a_smaller_case(finding))):
            self.reduce(finding)
            if blamer and len(finding.suspects) > 1 and finding.statements != before:
                finding.suspects = blamer.suspects(finding)

    def confirm(self, finding: Finding, original: Case) -> bool:
        attempts = dict.fromkeys((finding.case, original))
        finding.confirmed = any(self._moves_to(finding, case, fresh=True) for case in attempts)
        return finding.confirmed
