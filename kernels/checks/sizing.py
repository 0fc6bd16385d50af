"""Notes the shapes of the pool's buffers."""

from ...cases.observations import Observation, Spot
from ...cases.sites import targeted_sites
from ...cases.types import ServingCase
from ..drivers.interface import Driver
from ..drivers.registry import drive
from ..place import Place


def run(case: ServingCase, place: Place, seen: Observation) -> None:
    def observe(driver: Driver) -> None:
        for site in targeted_sites(case):
            for side, shape in driver.buffer_shapes(site).items():
                seen.shapes[Spot(driver.context.rank, 0, site.layer, site.name, side)] = shape

    drive(case, place, seen, observe)
