"""SGLang takes the launch for its card, and at the model's true widths every rank's buffers fit."""

from collections.abc import Iterator

from ...cases import launches
from ...cases.checks import Size
from ...cases.observations import Observation
from ...cases.types import ArchitectureCase
from ..failures import Outcome
from .shared.launches import LaunchCheck, wiring_failures

MOST_RANKS = 64


class StartUp(LaunchCheck):
    name = "start-up"
    allocates_only = True

    def sizes(self, case: ArchitectureCase, device: str) -> Iterator[Size]:
        yield from super().sizes(case, device)
        yield Size("ranks of an engine", launches.ranks(case), MOST_RANKS)
        yield Size("adapters", len(case.adapters), 256)

    def judge(self, case: ArchitectureCase, seen: Observation, outcome: Outcome) -> None:
        outcome.failures += wiring_failures(case, seen)
        outcome.effective, outcome.resolved = bool(seen.wrappers), seen.resolved
        outcome.wrappers = seen.wrappers


CHECK = StartUp()
