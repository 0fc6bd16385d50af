"""What a run has been asked to do."""

import dataclasses
from pathlib import Path

from msgspec import Struct

from ...cases import shapes
from ...cases.types import Case
from ...strategies import space
from .. import known
from ..server.options import ServerOptions
from . import profiles


class Settings(Struct, frozen=True):
    """Decided once, and handed to every xdist worker."""

    spec: str | None
    base: str | None
    device: str
    profile: str
    seed: int
    scale: float
    minutes: float | None
    excuse_known: bool
    run_pinned: bool
    known_file: str | None
    shapes_file: str | None
    architectures: tuple[str, ...]
    stop_at_first: bool
    shows_output: bool = False
    collectives: str = "nccl"
    # By property, the cases of the last run's findings.
    failed_last: dict[str, list[Case]] = {}
    only_last_failed: bool = False
    server: ServerOptions | None = None

    @property
    def is_for_a_change(self) -> bool:
        return self.profile == "change"

    @property
    def seeks_all_of_lora(self) -> bool:
        return bool(self.minutes) and not (self.is_for_a_change or self.server)

    def known(self) -> known.KnownFindings:
        return known.load(Path(self.known_file)) if self.known_file else known.load()

    def space(self) -> space.Space:
        chosen = profiles.space_for(self.profile, self.device)
        added = shapes.load(Path(self.shapes_file)) if self.shapes_file else {}
        return dataclasses.replace(chosen, models=chosen.models | added)
