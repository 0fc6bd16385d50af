"""Notes what each adapter's slot holds."""

from ...cases.observations import Observation, Spot
from ...cases.sites import targeted_sites
from ...cases.types import ServingCase
from ..drivers.interface import Driver
from ..drivers.registry import drive
from ..drivers.tensors import as_array
from ..place import Place


def run(case: ServingCase, place: Place, seen: Observation) -> None:
    def observe(driver: Driver) -> None:
        for adapter in range(len(case.adapters)):
            for site, held in driver.slot_weights(adapter, targeted_sites(case)).items():
                for side, tensor in held.items():
                    spot = Spot(driver.context.rank, 0, site.layer, site.name, side, adapter)
                    seen.tensors[spot] = as_array(tensor)

    drive(case, place, seen, observe)
