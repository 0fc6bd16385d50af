"""Notes what each wrapped layer gives for each batch."""

from ...cases.observations import Observation
from ...cases.sites import observed_sites
from ...cases.types import ServingCase
from ..drivers.interface import Driver
from ..drivers.registry import drive
from ..place import Place


def run(case: ServingCase, place: Place, seen: Observation) -> None:
    sites = observed_sites(case)

    def observe(driver: Driver) -> None:
        driver.serve(lambda step, into: driver.feed_layers(step, sites, into))

    drive(case, place, seen, observe)
