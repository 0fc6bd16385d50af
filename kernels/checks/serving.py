"""The checks that ask a driver about a pool, its wrapped layers or its whole model."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cases.observations import Observation, Spot
from ...cases.sites import observed_sites, targeted_sites
from ...cases.types import ServingCase
from ..bridge.runtime import RankContext
from ..drivers.hooks import HooksDriver
from ..drivers.manager.driver import ManagerDriver
from ..drivers.tensors import as_array
from ..place import Place
from ..stand_ins import operators


def _watched(case: ServingCase, place: Place) -> contextlib.AbstractContextManager[None]:
    """Watching each of torch's operators is slow, so it is for the cases that have graphs or side streams."""
    server = case.server
    is_needed = server.graph_batch or server.graph_tokens or server.backend == "triton_v2"
    return (
        operators.watching()
        if place.device == "cpu" and case.live and is_needed
        else contextlib.nullcontext()
    )


def on_each_rank(observe: Callable[[Any], None]) -> Callable[[ServingCase, Place, Observation], None]:
    """A live case has a worker for each rank. In any other, one worker plays the sampled ranks in turn."""

    def run(case: ServingCase, place: Place, seen: Observation) -> None:
        kind = HooksDriver if case.server.bare else ManagerDriver
        layout = replace(case.layout, sampled_ranks=())
        for rank in (place.rank,) if case.live else case.layout.ranks:
            if seen.stop:
                return
            context = RankContext(**vars(dataclasses.replace(place, rank=rank)), layout=layout)
            with tempfile.TemporaryDirectory(dir=place.scratch) as folder, _watched(case, place):
                driver = kind(case, context, Path(folder), seen)
                try:
                    driver.start()
                    observe(driver)
                except Exception as error:
                    seen.stop = driver.stop_for(error, place.root)

    return run


@on_each_rank
def sizing(driver: ManagerDriver) -> None:
    for site in targeted_sites(driver.case):
        for side, shape in driver.buffer_shapes(site).items():
            driver.seen.shapes[Spot(driver.context.rank, 0, site.layer, site.name, side)] = shape


@on_each_rank
def slicing(driver: ManagerDriver) -> None:
    for adapter in range(len(driver.case.adapters)):
        for site, held in driver.slot_weights(adapter, targeted_sites(driver.case)).items():
            for side, tensor in held.items():
                spot = Spot(driver.context.rank, 0, site.layer, site.name, side, adapter)
                driver.seen.tensors[spot] = as_array(tensor)


@on_each_rank
def _graph_buffers(driver: ManagerDriver) -> None:
    # Such a case has no batch.
    driver.serve(lambda step, into: None)
    driver.seen.buffers[driver.case.model.packing] = driver.graph_buffers()


def packing(case: ServingCase, place: Place, seen: Observation) -> None:
    """Notes the graph buffers over packed experts, and over plain ones as a control."""
    _graph_buffers(case, place, seen)
    _graph_buffers(replace(case, model=replace(case.model, packing="none"), steps=()), place, seen)


@on_each_rank
def layers(driver: ManagerDriver) -> None:
    sites = observed_sites(driver.case)
    driver.serve(lambda step, into: driver.feed_layers(step, sites, into))


@on_each_rank
def logprobs(driver: ManagerDriver) -> None:
    driver.serve(driver.score)
