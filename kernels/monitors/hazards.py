"""Faults that do not end a case, such as races. They go to a file that forks share, so any rank may note one."""

import msgspec

from ...cases.observations import Hazard, Locus, Observation
from .shared_log import SharedLog

_log = SharedLog()
# What this process has noted during the case. A race recurs in every layer and step.
_noted: set[Locus] = set()


def begin() -> None:
    """Starts this process's own notes."""
    _log.renew()


def note(hazard: Hazard) -> None:
    if hazard.locus not in _noted:
        _noted.add(hazard.locus)
        _log.append(msgspec.json.encode(hazard) + b"\n")


def take(seen: Observation) -> None:
    """Moves the notes into `seen`."""
    seen.hazards += msgspec.json.Decoder(Hazard).decode_lines(_log.take())
    _noted.clear()
