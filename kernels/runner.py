"""Runs one case in this process, as one rank or as each sampled rank in turn."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..strategies.cases.observations import Observation
from ..strategies.cases.types import Case, MappingCase
from .bridge import failures
from .bridge.runtime import Seat
from .checks import mapping, serving
from .interpreter import launches
from .stand_ins import usage


@dataclass(frozen=True)
class Place:
    root: Path
    device: str
    scratch: Path
    rank: int = 0
    rendezvous: str | None = None


def _run(case: Case, place: Place, folder: Path, seen: Observation) -> None:
    if isinstance(case, MappingCase):
        mapping.run(case, place.device, seen)
        return
    layout = replace(case.layout, sampled_ranks=())
    for rank in (place.rank,) if case.live else case.layout.ranks:
        serving.Run(case, Seat(layout, rank, place.device, place.rendezvous), place.root, seen)(folder)
        if seen.stop:
            return


def observe(case: Case, place: Place) -> Observation:
    seen = Observation()

    def count(*_: Any) -> None:
        seen.launches += 1

    launches.listeners[:] = [count]
    with tempfile.TemporaryDirectory(dir=place.scratch) as folder:
        try:
            _run(case, place, Path(folder), seen)
        except Exception as error:
            seen.stop = failures.stop_for(error, place.root, place.rank, None, may_refuse=False)
    seen.stand_ins = set(usage.used)
    return seen
