"""Faults that do not end a case, such as races. They go to a file that forks share, so any rank may note one."""

import fcntl
import os

import msgspec

from ...cases.observations import Hazard, Locus, Observation

_log = -1
# What this process has noted during the case. A race recurs in every layer and step.
_noted: set[Locus] = set()


def begin() -> None:
    """Starts this process's own notes."""
    global _log
    _log = os.memfd_create("hazards")
    fcntl.fcntl(_log, fcntl.F_SETFL, os.O_APPEND)


def note(hazard: Hazard) -> None:
    if hazard.locus not in _noted:
        _noted.add(hazard.locus)
        os.write(_log, msgspec.json.encode(hazard) + b"\n")


def take(seen: Observation) -> None:
    """Moves the notes into `seen`."""
    seen.hazards += msgspec.json.Decoder(Hazard).decode_lines(os.pread(_log, os.fstat(_log).st_size, 0))
    os.ftruncate(_log, 0)
    _noted.clear()


begin()
