"""Notes the logprobs that the real engine gives for each adapter, and what it has wrapped."""

from ...cases.observations import Observation
from ...cases.types import ArchitectureCase
from ..drivers.registry import drive_launch
from ..place import Place


def run(case: ArchitectureCase, place: Place, seen: Observation) -> None:
    drive_launch(case, place, seen)
