"""What the suite and its worker processes say to each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# The file in a fork server's folder that says which statements its workers trace.
PROBES = "probes.json"


@dataclass(frozen=True)
class Watching:
    """What the user gets to see of a fork server's workers."""

    # SGLang's prints and logs.
    output: bool = False
    # pdb stops at breakpoints and crashes: on this rank, or with None on the first that gets there.
    debugger: bool = False
    rank: int | None = None


UNWATCHED = Watching()


class Swap(NamedTuple):
    """A function of SGLang's, and a copy of its file whose code it is to have."""

    file: str
    function: str
    copy: Path


@dataclass(frozen=True)
class Hello:
    """The first message to a new worker."""

    # Leave Triton's interpreter as slow as it ships.
    stock: bool = False
    # A Python file to run first, and its arguments. Tests put faults into SGLang with it.
    prelude: tuple[str, ...] = ()
    swap: Swap | None = None
    # The worker forks engines, and so must never start CUDA itself.
    forks_engines: bool = False
    # Through what ranks on GPUs talk: "nccl" or "gloo".
    collectives: str = "nccl"


@dataclass(frozen=True)
class Ready:
    pid: int
    # Why this worker cannot run anything.
    failure: str | None = None
    # The device's name and the versions of what runs on it.
    environment: dict[str, str] | None = None
    # The watched statements that SGLang's import has run.
    reached: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Job:
    """A call of a function in a worker's table. The answer is its result."""

    function: str
    arguments: tuple[object, ...]
