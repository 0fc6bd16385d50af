"""What came of one property. It travels between pytest's processes as JSON."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from ...cases.totals import Totals
from ...cases.types import Case
from ...cases.wording import describe
from ..failures import Drift, Failure, Outcome

Verdict = Literal["pass", "finding", "known", "refused", "absent", "error", "interrupted"]


# Of two verdicts, the one that comes first here stands.
_PRECEDENCE = ("finding", "error", "interrupted", "known", "pass", "refused", "absent")
# How a failure stands against the base.
# regression: the base passes the case, or refuses it. changed: the base fails it in another way.
# inherited: in the same way. Where no base runs the case, a failure is known or new by the entries alone.
Standing = Literal["regression", "changed", "inherited", "known", "new"]

# With more changed functions than this, none is tried, and a case's having run them says little.
MOST_SUSPECTS = 16

COUNTED_AS = {
    "pass": "passed",
    "finding": "failed",
    "refused": "refused",
    "absent": "absent",
    "error": "errors",
}


def part_name(round: int) -> str:
    """What a property's name ends with, in a pytest item that runs a part of it. Round 0 is its first cases."""
    return f"-round-{round}" if round else "-first-cases"


def property_of(name: str) -> str:
    return re.sub(r"-(first-cases|round-\d)$", "", name)


class Fix(Struct, frozen=True):
    id: str
    in_part: bool = False
    by_refusal: bool = False


class Finding(Struct):
    case: Case
    failure: Failure
    known: str | None = None
    pinned: bool = False
    # False only if the property was cut short before the case could be run again in a fresh worker.
    confirmed: bool = True
    # How long the property had run, and how many cases, when it first met this fault.
    seconds: float = 0.0
    after_cases: int = 0
    standing: Standing = "new"
    # What the base does with the case, if that differs.
    on_base: str = ""
    # The run lets inherited failures pass.
    is_excused: bool = False
    # The changed statements that its case ran, and the changed functions that it is blamed on.
    statements: list[int] = []
    suspects: list[str] = []

    @property
    def weight(self) -> tuple[bool, int]:
        """The less, the better its case is to work on."""
        return self.case.kind.starts_engine, len("".join(describe(self.case)))

    def shares_a_fault_with(self, other: "Finding") -> bool:
        standings = {self.standing, other.standing}
        # A failure of a case that the base cannot run is the change's too, if it has suspects.
        of_the_change = {"regression", "changed", "new"} if self.suspects else {"regression", "changed"}
        if self.known or other.known or not standings <= of_the_change:
            return self.identity == other.identity and (bool(self.known) or len(standings) == 1)
        if max(len(self.suspects), len(other.suspects)) > MOST_SUSPECTS:
            return self.failure.key == other.failure.key
        return self.suspects == other.suspects or not set(self.suspects).isdisjoint(other.suspects)

    @property
    def takes_a_wait(self) -> bool:
        """An engine's hang is counted in iterations, and costs no more than any other history."""
        return self.failure.kind == "hang" and not self.case.kind.starts_engine

    @property
    def identity(self) -> object:
        return self.known or (self.case, self.failure.key)

    @property
    def is_allowed(self) -> bool:
        return self.is_excused or (self.known is not None and not self.case.kind.needs_a_server)


@dataclass
class PropertyResult(Totals):
    name: str
    verdict: Verdict = "interrupted"
    cases: int = 0
    # Of those: how many launched a Triton kernel, and how many could have failed.
    kernel_cases: int = 0
    effective: int = 0
    outcomes: dict[str, int] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    # Why cases were refused, absent or errors, with how many each.
    reasons: dict[str, int] = field(default_factory=dict)
    # Why the verdict is `error`, and a case that shows it.
    error: str | None = None
    error_case: Case | None = None
    # An assertion in the test's own code that has failed.
    assertion: str | None = None
    # Each case once: passed, inherited, known, failed, refused, absent or errors.
    counts: dict[str, int] = field(default_factory=dict)
    # Why cases that the base runs could not be tested, with how many each.
    lost: dict[str, int] = field(default_factory=dict)
    # The known findings that were met, also in a case that shows several and so is no finding of its own.
    known_faults: set[str] = field(default_factory=set)
    # Known findings whose pinned cases no longer fail.
    fixes: list[Fix] = field(default_factory=list)
    # Of `reached`, the statements that ran in a case that could have failed.
    tested: set[int] = field(default_factory=set)
    # By a changed model's class, why no case of it could run.
    untested_models: dict[str, str] = field(default_factory=dict)
    # Why there was no base after all.
    base_obstacle: str | None = None
    # A short hash of each distinct kernel specialisation that was compiled.
    compiled: set[str] = field(default_factory=set)
    drift: Drift | None = None
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0

    def absorb(self, other: Totals) -> None:
        assert isinstance(other, PropertyResult)
        verdict = min(self.verdict, other.verdict, key=_PRECEDENCE.index)
        met = {f.identity for f in self.findings}
        findings = self.findings + [finding for finding in other.findings if finding.identity not in met]
        super().absorb(other)
        self.verdict, self.findings, self.seconds = verdict, findings, round(self.seconds, 2)

    def fail_assertion(self, message: str) -> None:
        self.verdict, self.assertion = "finding", message

    def abort(self, reason: str) -> None:
        """The property cannot go on. What it has found stays."""
        has_finding = self.assertion or any(f.confirmed and not f.is_allowed for f in self.findings)
        self.verdict, self.error = "finding" if has_finding else "error", reason


def counting(name: str, outcome: Outcome) -> PropertyResult:
    """What one case adds to a result, whatever is made of its failures."""
    return PropertyResult(
        name,
        cases=1,
        kernel_cases=1 if outcome.launches else 0,
        effective=1 if outcome.effective or outcome.failures else 0,
        outcomes={outcome.verdict: 1},
        reasons={outcome.reason: 1} if outcome.reason else {},
        drift=outcome.drift,
        **outcome.totals(),
    )


def of_one_case(
    name: str, case: Case, outcome: Outcome, known_as: Callable[[Failure], str | None]
) -> PropertyResult:
    result, ids = counting(name, outcome), {found: known_as(found) for found in outcome.failures}
    result.findings = [
        Finding(case, found, one, standing="known" if one else "new") for found, one in ids.items()
    ]
    is_known = bool(ids) and all(ids.values())
    result.verdict = "known" if is_known else outcome.verdict
    result.counts = {"known" if is_known else COUNTED_AS[outcome.verdict]: 1}
    result.error = outcome.reason if outcome.verdict == "error" else None
    return result
