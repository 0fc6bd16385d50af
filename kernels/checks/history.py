"""Notes what each call to the real engine returns, and when."""

from ...cases.observations import Observation
from ...cases.types import EngineCase
from ..drivers.registry import drive_engine
from ..place import Place


def run(case: EngineCase, place: Place, seen: Observation) -> None:
    drive_engine(case, place, seen)
