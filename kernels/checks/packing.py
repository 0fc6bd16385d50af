"""Notes the graph buffers over packed experts, and over plain ones as a control."""

from msgspec.structs import replace

from ...cases.observations import Observation
from ...cases.types import ServingCase
from ..drivers.interface import Driver
from ..drivers.registry import drive
from ..place import Place


def run(case: ServingCase, place: Place, seen: Observation) -> None:
    def observe(driver: Driver) -> None:
        # Such a case has no batch.
        driver.serve(lambda step, into: None)
        seen.buffers[driver.case.model.packing] = driver.graph_buffers()

    drive(case, place, seen, observe)
    drive(replace(case, model=replace(case.model, packing="none"), steps=()), place, seen, observe)
