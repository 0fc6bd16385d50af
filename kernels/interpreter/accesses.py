"""The log of a launch: which program read, wrote or updated which addresses, and on which line."""

import sys
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from triton.runtime.interpreter import interpreter_builder

if TYPE_CHECKING:
    from .bounds import Region

Verb = Literal["reads", "writes", "updates"]
Program = tuple[int, int, int]
# Of a tensor that the launch has not written to yet. All reads of real weights would take gigabytes.
_MOST_READS_KEPT = 1 << 18


class Access(NamedTuple):
    """One load, store or atomic."""

    verb: Verb
    region: "Region"
    # Of the active lanes.
    pointers: NDArray[np.uint64]
    width: int
    file: str
    line: int
    # Of a store: the lanes whose value was not there already.
    changes: NDArray[np.bool_] | None
    # Of an atomic: RELAXED, ACQUIRE, RELEASE or ACQUIRE_RELEASE.
    order: str

    def offsets(self) -> NDArray[np.int64]:
        """In bytes, from the start of the tensor's storage."""
        return self.region.indices(self.pointers, 1)


log: list[tuple[Program, Access]] = []
# The storages that the launch has written to, by their addresses.
written: set[int] = set()


def _line_of_the_kernel() -> tuple[str, int]:
    frame: Any = sys._getframe(3)
    while frame.f_globals.get("__name__", "triton").startswith(("triton", "lora_conformance.kernels")):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def note(verb: Verb, region: "Region", pointers: Any, width: int, changes: Any, order: str) -> None:
    if verb != "reads":
        written.add(region.address)
    elif region.address not in written:
        if region.reads > _MOST_READS_KEPT:
            return
        region.reads += pointers.size
    access = Access(verb, region, pointers, width, *_line_of_the_kernel(), changes, order)
    log.append((interpreter_builder.grid_idx, access))
