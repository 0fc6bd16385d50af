"""Finds two programs of a launch that touch one address, where the result would depend on which ran first.

Atomics do not conflict with each other, nor do stores of the same value. A release that an acquire reads from
orders all that came before the one ahead of all that comes after the other.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cases.observations import Hazard, Locus
from ..monitors import hazards
from . import accesses
from .accesses import Access, Program

# What a lane does to its address. A store of the value that is there already keeps it.
_READS, _KEEPS, _CHANGES, _UPDATES = range(4)
# By what a lane does, what no other program may have done there before.
_CLASHES = {
    _READS: {_CHANGES, _UPDATES},
    _KEEPS: {_UPDATES},
    _CHANGES: {_READS, _KEEPS, _CHANGES, _UPDATES},
    _UPDATES: {_READS, _KEEPS, _CHANGES},
}


class _Lanes(NamedTuple):
    """All accesses to one storage, lane by lane, in the order of the log."""

    places: NDArray[np.int64]
    positions: NDArray[np.int64]
    programs: NDArray[np.int64]
    deeds: NDArray[np.int64]


def _deeds(access: Access) -> NDArray[Any]:
    if access.changes is not None:
        return access.changes + _KEEPS
    return np.full(
        access.pointers.size, {"reads": _READS, "writes": _CHANGES, "updates": _UPDATES}[access.verb]
    )


def _contested(positions: list[int], unit: int) -> _Lanes | None:
    """The lanes at those places, of `unit` bytes each, that several programs touch and one of them alters."""
    programs, touches = zip(*(accesses.log[position] for position in positions), strict=True)
    numbers = {program: number for number, program in enumerate(dict.fromkeys(programs))}
    if len(numbers) == 1 or all(access.verb == "updates" for access in touches):
        return None
    spans = [access.width // unit for access in touches]
    offsets = (
        access.offsets() if span == 1 else (access.offsets()[:, None] + np.arange(span) * unit).ravel()
        for access, span in zip(touches, spans, strict=True)
    )
    places = np.concatenate(list(offsets)) // unit
    counts = [access.pointers.size * span for access, span in zip(touches, spans, strict=True)]
    owners = np.repeat([numbers[program] for program in programs], counts)
    last_owner = np.empty(places.max() + 1, np.int32)
    last_owner[places] = owners
    shared = places[last_owner[places] != owners]
    if not shared.size:
        return None
    deeds = np.concatenate([_deeds(access).repeat(span) for access, span in zip(touches, spans, strict=True)])
    wanted = np.isin(places, shared) & np.isin(places, places[deeds >= _CHANGES])
    return _Lanes(*(values[wanted] for values in (places, np.repeat(positions, counts), owners, deeds)))


def _ordered_before() -> list[int]:
    """For each position in the log, a bit for each earlier one that atomics have ordered ahead of it."""
    released = collections.defaultdict[int, int](int)
    before: list[int] = []
    for _, own in itertools.groupby(accesses.log, lambda entry: entry[0]):
        first, acquired = len(before), 0
        for _, access in own:
            before.append(acquired)
            addresses = (
                (access.offsets() + access.region.address).tolist() if access.order != "RELAXED" else []
            )
            for address in addresses if "ACQUIRE" in access.order else ():
                acquired |= released[address]
            for address in addresses if "RELEASE" in access.order else ():
                released[address] |= acquired | (1 << len(before)) - (1 << first)
    return before


def _conflicts(lanes: _Lanes, ordered_before: Callable[[], list[int]]) -> Iterator[tuple[int, int, int]]:
    """Each place, with the positions of two accesses that race there."""
    earlier = collections.defaultdict[tuple[int, int], list[tuple[int, int]]](list)
    for place, position, program, deed in zip(*(values.tolist() for values in lanes), strict=True):
        keepers = earlier[place, _KEEPS]
        if deed == _READS and keepers and keepers[-1][1] == program:
            # It reads what it has stored itself.
            continue
        for other_position, other in itertools.chain(*(earlier[place, clash] for clash in _CLASHES[deed])):
            if other != program and not ordered_before()[position] >> other_position & 1:
                yield place, other_position, position
        earlier[place, deed].append((position, program))


def _told(program: Program, access: Access, offset: int) -> str:
    element = f"element {offset // access.width} of {access.region.name}"
    return f"program {program} {access.verb} {element} at {Path(access.file).name}:{access.line}"


def check(kernel: str) -> None:
    """Call it at the end of a launch."""
    by_storage: dict[int, list[int]] = {address: [] for address in accesses.written}
    for position, (_, access) in enumerate(accesses.log):
        if access.region.address in by_storage:
            by_storage[access.region.address].append(position)
    ordered_before = functools.cache(_ordered_before)
    for positions in by_storage.values():
        unit = min(accesses.log[position][1].width for position in positions)
        lanes = _contested(positions, unit)
        if lanes and (conflict := next(_conflicts(lanes, ordered_before), None)):
            place, *pair = conflict
            first, second = (_told(*accesses.log[position], place * unit) for position in pair)
            locus = Locus(kernel=kernel, argument=accesses.log[pair[1]][1].region.name)
            hazards.note(Hazard("race", locus, f"nothing orders these two in {kernel}: {first}; {second}"))
