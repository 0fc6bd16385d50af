"""Shares a run's cases, or its minutes, among its properties."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ...cases.facts import facts
from ...cases.types import Case
from ..failures import Outcome
from .profiles import Profile

# A property's opening is its first few cases. Every opening may run before the rest of any.
Part = Literal["whole", "opening", "rest"]
# Yields a property's cases, or its recipes, up to a total if there is one. It skips those already taken.
Draw = Callable[[int | None, int], Iterator[Any]]


class Saturation:
    """Whether cases still reach new combinations of facts, or new specialisations of kernels."""

    def __init__(self, patience: int) -> None:
        self._patience, self._reached = patience, set[int]()
        self._cases = self._cases_at_last_gain = 0

    def add(self, case: Case, outcome: Outcome) -> None:
        self._cases += 1
        marks = {hash(facts(case)), *map(hash, outcome.specialisations)}
        if not marks <= self._reached:
            self._reached |= marks
            self._cases_at_last_gain = self._cases

    @property
    def is_reached(self) -> bool:
        """Nothing new for `patience` cases, nor for as long as it took to reach all else."""
        idle = self._cases - self._cases_at_last_gain
        return idle >= max(self._patience, self._cases_at_last_gain)


@dataclass
class Allowance:
    """What one part of a property may spend. It can be given more, or less, while it runs."""

    part: Part
    # Of the property's cases, it takes those from `taken` up to `limit`. With no limit, time decides.
    taken: int = 0
    limit: int | None = None
    # By `time.monotonic`.
    deadline: float = math.inf
    saturation: Saturation | None = None

    def give(self, cases: int = 0, seconds: float = 0) -> None:
        """A negative amount takes some away."""
        self.limit = None if self.limit is None else self.limit + cases
        self.deadline += seconds

    def take(self, draw: Draw) -> Iterator[Any]:
        while self.limit is None or self.taken < self.limit:
            asked = self.limit
            for position, drawn in enumerate(draw(asked, self.taken), self.taken):
                # A test's own examples come on top, so only a limit that has fallen cuts the draw short.
                if asked and self.limit is not None and asked > self.limit <= position:
                    self.taken = position
                    return
                yield drawn
            if asked is None:
                return
            self.taken = asked

    def spend(self, case: Case, outcome: Outcome) -> None:
        if self.saturation:
            self.saturation.add(case, outcome)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def has_had_its_time(self) -> bool:
        return self.seconds_left < 0 or bool(self.saturation and self.saturation.is_reached)


class Budget:
    """The budget of one of the `workers` processes that run properties."""

    def __init__(self, profile: Profile, scale: float, seconds_left: float | None, workers: int) -> None:
        self._profile, self._scale, self._workers = profile, scale, workers
        self.end = None if seconds_left is None else time.monotonic() + seconds_left

    def opening(self, asked: int) -> int:
        """`asked` is the property's number of cases in `ci`."""
        total = self._profile.cases(asked, self._scale)
        return min(max(2, total // 30), total // 3)

    def allowance(self, asked: int, part: Part, properties_left: int, is_workers_last: bool) -> Allowance:
        if self.end is None:
            taken = self.opening(asked) if part == "rest" else 0
            limit = self.opening(asked) if part == "opening" else self._profile.cases(asked, self._scale)
            return Allowance(part, taken, limit)
        # An equal share of what is left, so that time which one property leaves goes to the later ones.
        now = time.monotonic()
        turns = 1 if is_workers_last else max(2, math.ceil(properties_left / self._workers))
        return Allowance(part, deadline=now + max(0.0, self.end - now) / turns, saturation=Saturation(asked))
