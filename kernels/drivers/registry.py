"""Picks a case's driver, and starts it on each rank that this worker plays."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ...cases.observations import Observation
from ...cases.types import ArchitectureCase, EngineCase, ServingCase
from ..bridge.features import Absent
from ..bridge.runtime import RankContext
from ..place import Place
from .engine import histories, host, start_up, twins
from .hooks import HooksDriver
from .interface import Driver
from .manager.driver import ManagerDriver

DRIVERS: tuple[type[Driver], ...] = (HooksDriver, ManagerDriver)


def drive_history(case: EngineCase, place: Place, seen: Observation) -> None:
    """The engine starts its own ranks, and has no layers to look into."""
    seen.absorb(host.observe(functools.partial(histories.play, case), place))


def _drive_on_a_cpu(play: host.Play, place: Place, seen: Observation) -> None:
    if place.device != "cpu":
        raise Absent("an architecture's case runs on a CPU only", is_environment=True)
    seen.absorb(host.observe(play, place))


def drive_twin(case: ArchitectureCase, place: Place, seen: Observation) -> None:
    _drive_on_a_cpu(functools.partial(twins.play, case), place, seen)


def drive_start_up(case: ArchitectureCase, place: Place, seen: Observation) -> None:
    _drive_on_a_cpu(functools.partial(start_up.play, case), place, seen)


def drive(case: ServingCase, place: Place, seen: Observation, observe: Callable[[Driver], None]) -> None:
    """A live case has a worker for each rank. In any other, one worker plays the sampled ranks in turn."""
    (chosen,) = (driver for driver in DRIVERS if driver.takes(case))
    layout = replace(case.layout, sampled_ranks=())
    for rank in (place.rank,) if case.live else case.layout.ranks:
        if seen.stop:
            return
        context = RankContext(layout, rank, place.device, place.rendezvous, place.gpus, place.collectives)
        with tempfile.TemporaryDirectory(dir=place.scratch) as folder:
            driver = chosen(case, context, Path(folder), seen)
            try:
                driver.start()
                observe(driver)
            except Exception as error:
                seen.stop = driver.stop_for(error, place.root)
