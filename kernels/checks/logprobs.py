"""Notes the logprob of each token, after the model's whole forward pass."""

from ...cases.observations import Observation
from ...cases.types import ServingCase
from ..drivers.registry import drive
from ..place import Place


def run(case: ServingCase, place: Place, seen: Observation) -> None:
    drive(case, place, seen, lambda driver: driver.serve(driver.score))
