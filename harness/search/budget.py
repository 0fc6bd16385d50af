"""Shares a run's cases among its properties."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from .profiles import Profile

# A property's opening is its first few cases. Every opening may run before the rest of any.
Part = Literal["whole", "opening", "rest"]
# Yields a property's cases, or its recipes, up to a total if there is one. It skips those already taken.
Draw = Callable[[int | None, int], Iterator[Any]]


@dataclass
class Allowance:
    """What one part of a property may spend. Its limit can be raised while it runs."""

    part: Part
    # Of the property's cases, it takes those from `taken` up to `limit`.
    taken: int = 0
    limit: int = 0

    def take(self, draw: Draw) -> Iterator[Any]:
        while self.taken < (asked := self.limit):
            yield from draw(asked, self.taken)
            self.taken = asked


class Budget:
    def __init__(self, profile: Profile, scale: float) -> None:
        self._profile, self._scale = profile, scale

    def opening(self, asked: int) -> int:
        """`asked` is the property's number of cases in `ci`."""
        total = self._profile.cases(asked, self._scale)
        return min(max(2, total // 30), total // 3)

    def probe(self, asked: int) -> Allowance:
        """The opening of a timed run."""
        return Allowance("opening", limit=max(1 if asked < 20 else 2, round(asked * self._scale / 30)))

    def allowance(self, asked: int, part: Part) -> Allowance:
        taken = self.opening(asked) if part == "rest" else 0
        limit = self.opening(asked) if part == "opening" else self._profile.cases(asked, self._scale)
        return Allowance(part, taken, limit)
