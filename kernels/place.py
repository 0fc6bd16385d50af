"""Where a worker runs a case."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Place:
    # The folder that holds the `sglang` package.
    root: Path
    device: str
    scratch: Path
    # If ranks run at once: this worker's, and where they meet.
    rank: int = 0
    rendezvous: str | None = None
    # The GPU of every rank.
    gpus: tuple[int, ...] = ()
    # The backend of torch.distributed through which they talk.
    collectives: str = "gloo"
