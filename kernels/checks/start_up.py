"""Notes what SGLang makes of a launch, and the buffers of each wrapper on each rank."""

from ...cases.observations import Observation
from ...cases.types import ArchitectureCase
from ..drivers.registry import drive_launch
from ..place import Place


def run(case: ArchitectureCase, place: Place, seen: Observation) -> None:
    drive_launch(case, place, seen)
