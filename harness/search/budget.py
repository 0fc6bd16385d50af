"""Shares a run's minutes among its properties, by who still reaches new ground."""

import math
import time

from ...cases.facts import facts
from ...cases.types import Case
from ..failures import Outcome


class Ground:
    """What a property's cases have reached: combinations of facts, and specialisations of kernels."""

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
    def is_used_up(self) -> bool:
        """Nothing new for `patience` cases, nor for as long as it took to reach all else."""
        idle = self._cases - self._cases_at_last_gain
        return idle >= max(self._patience, self._cases_at_last_gain)


class Clock:
    def __init__(self, seconds_left: float, workers: int) -> None:
        self.end, self._workers = time.monotonic() + seconds_left, workers

    def deadline(self, properties_left: int, is_workers_last: bool) -> float:
        """An equal share of what is left, so that time which one property leaves goes to the later ones."""
        now = time.monotonic()
        turns = 1 if is_workers_last else max(2, math.ceil(properties_left / self._workers))
        return now + max(0.0, self.end - now) / turns
