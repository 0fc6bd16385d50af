"""One property's cases that reached something new, and the variations that are made of them."""

import random
import re
from collections import Counter
from dataclasses import dataclass, field

from ...cases import variations
from ...cases.types import Case
from ..change import Change
from ..failures import Outcome
from .results import Finding

# A statement, or how far apart the two sides of one of its comparisons were.
Mark = int | tuple[int, int, int]
_NUMBER = re.compile(r"(?<![\w.])\d{1,7}(?![\w.])")
_SHARE_DRAWN = 0.4
# Past this many, only a case with something new is kept.
_ENOUGH_KEPT = 100
_MARKS_KEPT = 32
_TRIES = 20


@dataclass
class Kept:
    case: Case
    # Its rarest.
    marks: list[Mark]
    # The two sides of the comparisons that it made, and the numbers that its changed statements name.
    compared: list[tuple[int, int]]
    named: list[int]
    # The added switches that it asked for.
    switches: list[str]


def _statement(mark: Mark) -> int:
    return mark if isinstance(mark, int) else mark[0]


def _comparisons(outcome: Outcome) -> dict[Mark, tuple[int, int]]:
    found: dict[Mark, tuple[int, int]] = {}
    for (number, operand), left in sorted(outcome.operands.items()):
        if (right := outcome.operands.get((number, operand + 1))) is not None:
            distance = (left - right).bit_length() * (1 if left > right else -1)
            found[number, operand, distance] = left, right
    return found


def _numbers_named(change: Change, reached: list[int]) -> list[int]:
    """In the changed statements that ran, and in the changed constants of their files."""
    ran = [one for number in reached if (one := change.statements[number]).is_changed][:_MARKS_KEPT]
    texts = [
        one.text
        for one in (
            *ran,
            *(c for file in {one.file for one in ran} for c in change.changed_outside_functions[file]),
        )
    ]
    return sorted({int(digits) for text in texts for digits in _NUMBER.findall(text)} - {0, 1})


@dataclass
class Corpus:
    """It goes from turn to turn, and only the seed and the cases' outcomes decide what it gives next."""

    draw: random.Random
    is_probed: bool = False
    # More cases would only cost time.
    is_done: bool = False
    # How many cases it has had from the property since the probe.
    drawn: int = 0
    kept: list[Kept] = field(default_factory=list)
    hits: Counter[Mark] = field(default_factory=Counter)
    tried: set[Case] = field(default_factory=set)
    # Cases to run before any other, and what the plan has had compiled.
    waiting: list[Case] = field(default_factory=list)
    compiled: set[object] = field(default_factory=set)
    # Those of the earlier turns, which need not be told again.
    findings: list[Finding] = field(default_factory=list)
    # The time that it has been given and not used, and what a case has cost of late.
    seconds_left: float = 0.0
    seconds_a_case: float = 0.0

    def charge(self, seconds: float) -> None:
        self.seconds_left -= seconds
        self.seconds_a_case += (seconds - self.seconds_a_case) / 4

    def _worth(self, mark: Mark, change: Change) -> float:
        return change.closeness(_statement(mark)) / self.hits[mark]

    def add(self, case: Case, outcome: Outcome, change: Change, is_drawn: bool) -> None:
        # A file is imported once in a process, by whichever case comes first.
        reached = sorted(n for n in outcome.reached if change.statements[n].function)
        comparisons = _comparisons(outcome)
        marks: list[Mark] = [*reached, *comparisons]
        self.hits.update(marks)
        is_new = any(self.hits[mark] == 1 for mark in marks)
        adds_variety = is_drawn and len(self.kept) < _ENOUGH_KEPT and not change.goals.isdisjoint(reached)
        if (
            outcome.verdict == "pass"
            and outcome.effective
            and (is_new or adds_variety)
            and variations.axes(case)
        ):
            rarest = sorted(marks, key=lambda mark: -self._worth(mark, change))[:_MARKS_KEPT]
            compared = [
                sides for mark, sides in comparisons.items() if mark in rarest or len(comparisons) < 8
            ]
            asked = [name for name, readers in change.switches.items() if not readers.isdisjoint(reached)]
            self.kept.append(Kept(case, rarest, compared, _numbers_named(change, reached), asked))

    def _resized(self, kept: Kept, case: Case, device: str) -> Case | None:
        draw, every = self.draw, variations.axes(case)
        aims = [*kept.compared, *((0, number) for number in kept.named)]
        now, wanted = draw.choice(aims) if aims and draw.random() < 0.6 else (0, 0)
        if now and draw.random() < 0.25:
            now, wanted = wanted, now
        # The size that was compared is likely one of the case's own.
        among = [axis for axis in every if axis.size == now and draw.random() < 0.7] or every
        name = draw.choice(sorted({axis.name for axis in among}))
        axis = draw.choice([axis for axis in among if axis.name == name])
        size = axis.size
        if wanted:
            ways = [wanted, wanted * size // now, size + wanted - now] if now else [wanted]
            return variations.resized(
                case, axis, draw.choice(ways) + draw.choice((1, 1, 0, 0, -1, 3)), device
            )
        sizes = (size + 1, size - 1, size // 2, 2 * size, 2 * size + 1, 4 * size + 1, 16 * size + 1)
        return variations.resized(case, axis, draw.choice(sizes), device)

    def variation(self, change: Change, device: str, must: bool = False) -> Case | None:
        """None if it is a drawn case's turn, unless it `must`, or if nothing new comes of the kept ones."""
        if self.waiting:
            return self.waiting.pop(0)
        for _ in range(_TRIES if self.kept and (must or self.draw.random() > _SHARE_DRAWN) else 0):
            rivals = self.draw.choices(self.kept, k=3)
            kept = max(rivals, key=lambda one: sum(self._worth(mark, change) for mark in one.marks))
            case: Case | None = kept.case
            if kept.switches and self.draw.random() < 0.7:
                case = variations.with_switches(kept.case, kept.switches)
            for _ in range(self.draw.choice((1, 1, 1, 2, 3, 0))):
                case = case and self._resized(kept, case, device)
            if case and (case := variations.reseeded(case, self.draw)) not in self.tried:
                self.tried.add(case)
                return case
        return None
