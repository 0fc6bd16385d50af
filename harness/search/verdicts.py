"""What a case's outcome says about the target: against the base, and against the known findings."""

import itertools
from dataclasses import dataclass, field

from ...cases import smaller
from ...cases.types import Case
from ...cases.variations import switches_of, with_switches
from ..errors import one_line
from ..failures import Failure, Outcome
from ..known import Entry
from ..known.on_target import KnownOnTarget, controlled
from .results import Fix, Standing
from .sameness import fail_alike, is_inherited

# How many of a case's nearest relatives are tried on a base that cannot run the case itself.
_RELATIVES, _RELATIVES_OF_A_HISTORY = 150, 8


@dataclass(frozen=True)
class Diagnosis:
    case: Case
    failure: Failure
    standing: Standing
    # The known findings that it belongs to. With several, the case shows none of them alone.
    ids: tuple[str, ...] = ()
    # What the base does with the case, if that differs.
    on_base: str = ""

    @property
    def is_excusable(self) -> bool:
        return self.standing in ("inherited", "known")


@dataclass
class Assessment:
    outcome: Outcome
    # Some may come from the case's controls.
    diagnoses: list[Diagnosis] = field(default_factory=list)
    # Why a case, or a control of it, could not be tested although the base or the floor runs it.
    lost: list[tuple[str, Case]] = field(default_factory=list)
    # The watched statements that the case and its controls ran, as far as they could have failed.
    tested: set[int] = field(default_factory=set)


def _told(base: Outcome) -> str:
    if base.failures:
        return "; ".join(f"{f.kind} at {f.signature}: {one_line(f.message)[:300]}" for f in base.failures[:2])
    return "passes" if base.verdict == "pass" else f"{base.verdict}: {one_line(base.reason)[:300]}"


def _why_lost(outcome: Outcome) -> str:
    notes = [f"looked for {outcome.symbol}"] if outcome.symbol else []
    if outcome.bridge:
        notes.append(f"bridged in {outcome.bridge}")
    return f"{outcome.reason} ({'; '.join(notes)})" if notes else outcome.reason


class Verdicts:
    """Without a `base`, the known findings decide, and a `floor` says which cases the target must run."""

    def __init__(
        self, target: KnownOnTarget, base: KnownOnTarget | None = None, floor: KnownOnTarget | None = None
    ) -> None:
        self.target, self.base, self.floor = target, base, floor
        # A failure is named by what the base has. A base with no version may have any entry.
        self._holder = base or target
        has_any = base and base.evaluator.target.version is None
        self.entries = list(target.known.entries) if has_any else self._holder.entries
        if base:
            # The search only turns on switches that the base lacks.
            base.as_run = lambda case: with_switches(case, ())
            # The target's failure has had its run without LoRA. That spares the base an engine.
            base.is_due_to_lora = lambda case, on_base: fail_alike(target.outcome(case), on_base)

    def causes(self, case: Case) -> list[Entry]:
        return self._holder.causes(case, self.entries)

    def _by_entries_alone(self, case: Case, found: Failure, on_base: str = "") -> Diagnosis:
        ids = tuple(self.target.ids(case, found))
        return Diagnosis(case, found, "known" if ids else "new", ids, on_base)

    def _is_inherited(self, case: Case, found: Failure, outcome: Outcome) -> bool:
        assert self.base
        first = self.base.outcome(case)
        if is_inherited(found, outcome, first):
            return True
        if not first.failures:
            return False
        # A fault that races, or reads stale memory, does not even fail the base in the same way twice.
        second = self.base.run(case)
        alike = [other for other in first.failures if other.key == found.key]
        is_unsteady = bool(alike) and not is_inherited(alike[0], first, second)
        return is_unsteady or is_inherited(found, outcome, second)

    def diagnose(self, case: Case, found: Failure, outcome: Outcome) -> Diagnosis | None:
        """Judges a failure by this case alone. None for a refusal that says nothing against the target."""
        if found is outcome.refusal:
            base = self.base.outcome(case) if self.base else None
            is_new = base and base.verdict == "pass" and not (self.causes(case) or switches_of(case))
            if is_new:
                return Diagnosis(case, found, "regression", on_base="passes")
            # A launch that ought to work, and that SGLang turns down, can be on record too.
            ids = tuple(self.target.naming(case, found, self.causes(case)))
            return Diagnosis(case, found, "inherited" if self.base else "known", ids) if ids else None
        if self.base is None:
            return self._by_entries_alone(case, found)
        if self._is_inherited(case, found, outcome):
            return Diagnosis(
                case, found, "inherited", tuple(self.target.naming(case, found, self.causes(case)))
            )
        base = self.base.outcome(case)
        if base.verdict in ("absent", "error"):
            return self._by_entries_alone(case, found, _told(base))
        races = [
            entry
            for entry in self.causes(case)
            if self.target.is_race(entry.id) or (found.depends_on_timing and entry.covers(case, found))
        ]
        if ids := tuple(self.target.naming(case, found, races)):
            return Diagnosis(case, found, "inherited", ids)
        return Diagnosis(case, found, "changed" if base.failures else "regression", on_base=_told(base))

    def _without_the_new_feature(self, diagnosis: Diagnosis) -> Diagnosis:
        """A case that only the target can run may fail for an old fault. A relative that both run then shows it too."""
        base, case = self.base, diagnosis.case
        if base is None or diagnosis.standing != "new":
            return diagnosis
        most = _RELATIVES_OF_A_HISTORY if case.kind.starts_engine else _RELATIVES
        for relative in itertools.islice(smaller.relatives(case), most):
            if any(found.key == diagnosis.failure.key for found in base.outcome(relative).failures):
                outcome = self.target.outcome(relative)
                alike = (found for found in outcome.failures if found.key == diagnosis.failure.key)
                for other in filter(None, (self.diagnose(relative, found, outcome) for found in alike)):
                    return other
        return diagnosis

    def _one_cause_at_a_time(self, case: Case, causes: list[Entry]) -> list[Case] | None:
        """None unless the causes can all be taken away, and there are several."""
        alone = [controlled(case, [other for other in causes if other is not kept]) for kept in causes]
        is_parted = len(causes) > 1 and not self.causes(controlled(case, causes))
        return [one for one in dict.fromkeys(alone) if one != case] if is_parted else None

    def _is_lost(self, case: Case, outcome: Outcome) -> bool:
        """Against a base, a new refusal is a regression instead. A new switch may need what is not here."""
        if switches_of(case):
            return False
        if outcome.verdict in ("absent", "error") and (other := self.base or self.floor):
            return other.outcome(case).verdict in ("pass", "finding")
        if outcome.verdict == "refused" and self.floor:
            return self.floor.outcome(case).verdict == "pass" and not self.floor.causes(case)
        return False

    def _assess(self, case: Case, into: Assessment, done: set[Case]) -> None:
        done.add(case)
        outcome = self.target.outcome(case)
        if outcome.effective and outcome.verdict in ("pass", "finding"):
            into.tested |= outcome.reached
        if outcome.verdict == "pass":
            return
        if self._is_lost(case, outcome):
            into.lost.append((_why_lost(outcome), case))
        if outcome.verdict in ("absent", "error"):
            return
        own = [diagnosis for found in outcome.faults if (diagnosis := self.diagnose(case, found, outcome))]
        own = [self._without_the_new_feature(diagnosis) for diagnosis in own]
        if not all(diagnosis.is_excusable for diagnosis in own):
            into.tested |= outcome.reached
        causes, before = self.causes(case), len(into.diagnoses)
        changed = [diagnosis for diagnosis in own if diagnosis.standing == "changed"]
        parted = self._one_cause_at_a_time(case, causes) if changed else None
        # The controlled case is a test in its own right, so that nothing hides behind a known fault.
        for further in (controlled(case, causes), *(parted or ())):
            if further not in done:
                self._assess(further, into, done)
        explained = parted or any(not diagnosis.is_excusable for diagnosis in into.diagnoses[before:])
        into.diagnoses += [
            diagnosis for diagnosis in own if not (explained and diagnosis.standing == "changed")
        ]

    def assess(self, case: Case) -> Assessment:
        assessment = Assessment(self.target.outcome(case))
        self._assess(case, assessment, set())
        return assessment

    def _had_it(self, entry: Entry) -> list[Case]:
        """The entry's pinned cases that fail on the base, or that ought to fail on this target."""
        pinned, version = self.target.known.pinned[entry.id], self.target.evaluator.target.version
        if self.base:
            return [case for case in pinned if self.base.status_of(entry, case) == "present"]
        return pinned if entry.has_appeared_by(version) else []

    def fix_of(self, entry: Entry) -> Fix | None:
        if not self.base and self.target.state(entry) == "present":
            return None
        statuses = {self.target.status_of(entry, case) for case in self._had_it(entry)}
        if not {"passes", "refused"} & statuses:
            return None
        still_fails = bool({"present", "fails-otherwise"} & statuses)
        return Fix(entry.id, in_part=still_fails, by_refusal="refused" in statuses)
