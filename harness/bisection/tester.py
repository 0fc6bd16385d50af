"""Says of one release or commit whether it has a given fault, and remembers that across interruptions."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import msgspec

from ...cases.types import Case
from ..errors import CannotTest, one_line
from ..evaluate import evaluator
from ..failures import Failure, Kind, Outcome
from ..reports.disk import write_whole
from ..targets import Target, cache

State = Literal["good", "bad", "skip"]


class Revision(NamedTuple):
    # A release's number or a commit's hash.
    id: str
    label: str
    checked_out: Callable[[], AbstractContextManager[Target]]


class Conclusion(NamedTuple):
    # Whether the change ends the fault, as opposed to starting it.
    is_fix: bool
    # Oldest first. More than one if skips hide which it is.
    candidates: list[Revision]
    files: Sequence[str] = ()


class Mark(msgspec.Struct, frozen=True):
    state: State
    reason: str = ""


class Checkpoint(msgspec.Struct):
    """What is being bisected, and every answer so far by revision."""

    case: Case | None = None
    fault: tuple[Kind, str] | None = None
    # What the good end fails with too.
    beside: list[tuple[Kind, str]] = []
    answers: dict[str, Mark] = {}


def _runs_as_far_as(outcome: Outcome, step: int | None) -> bool:
    """Whether the outcome could show a failure of that step."""
    ends = [found.step for found in outcome.faults if found.is_stop or found is outcome.refusal]
    return outcome.verdict in ("pass", "finding") and all(
        end is not None and end > (-1 if step is None else step) for end in ends
    )


def telling_fault(bad: Outcome, good: Outcome) -> Failure | None:
    """A failure that the bad end has and the good end lacks, whatever else both fail with."""
    at_good = {found.key for found in good.faults}
    own = [found for found in bad.faults if found.key not in at_good]
    if good.refusal and not good.failures:
        # A clean refusal mends a failure.
        return next((found for found in own if found is not bad.refusal), None)
    same_stop = {(found.kind, found.step) for found in good.failures if found.is_stop}
    return next(
        (
            found
            for found in own
            if _runs_as_far_as(good, found.step)
            or (not found.is_stop and any((other.kind, other.step) in same_stop for other in bad.failures))
        ),
        None,
    )


def classify(outcome: Outcome, fault: tuple[Kind, str], beside: list[tuple[Kind, str]]) -> Mark:
    """`beside` is what the good end fails with too."""
    if any(found.key == fault for found in outcome.faults):
        return Mark("bad")
    others = [found for found in outcome.faults if found.key not in beside]
    if other := next((found for found in others if found is not outcome.refusal), None):
        return Mark("skip", "fails in another way: {} at {}".format(*other.key))
    if not others and outcome.verdict not in ("absent", "error"):
        return Mark("good")
    label = "could not test" if outcome.verdict == "error" else outcome.verdict
    return Mark("skip", f"{label}: {one_line(outcome.reason)[:200]}")


def outcomes(revision: Revision, cases: list[Case]) -> list[Outcome]:
    """A revision that cannot be imported is an outcome. A download that fails is not, and ends the search."""
    with revision.checked_out() as target:
        try:
            with evaluator(target) as judge:
                return [judge.confirmed(case) for case in cases]
        except CannotTest as error:
            return [Outcome("error", reason=str(error).replace(f" from {target.root}", ""))] * len(cases)


class Tester:
    def __init__(self, question: object, show: Callable[[str], None]) -> None:
        """The same `question` picks up where an unfinished search left off."""
        name = hashlib.sha256(json.dumps(question).encode()).hexdigest()[:16]
        self._path, self._show = cache.folder("bisect") / f"{name}.json", show
        self.progress = Checkpoint()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self.progress = msgspec.json.decode(self._path.read_bytes(), type=Checkpoint)
            show(f"resuming: {len(self.progress.answers)} revisions are already tested")

    def note(self, revision: Revision, answer: Mark, suffix: str = "") -> None:
        self.progress.answers[revision.id] = answer
        # With a read-only cache, the search only cannot be resumed.
        with contextlib.suppress(CannotTest):
            write_whole(self._path, msgspec.json.encode(self.progress))
        self._show(f"{answer.state:<5} {revision.label}{suffix}")
        if answer.reason:
            self._show(f"      {answer.reason}")

    def __call__(self, revision: Revision, left: int | None = None) -> Mark:
        case, fault, answers = self.progress.case, self.progress.fault, self.progress.answers
        assert case and fault
        if revision.id not in answers:
            suffix = "" if left is None else f"  ({left} candidates)"
            self.note(revision, classify(outcomes(revision, [case])[0], fault, self.progress.beside), suffix)
        return answers[revision.id]

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
