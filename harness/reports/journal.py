"""What a run has so far, on disk: the case that each process is running, and each property's results."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

import msgspec
import psutil

from ...cases import files
from ...cases.types import Case
from ..errors import CannotTest
from ..search.results import PropertyResult
from .disk import write_whole


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


class Journal:
    """It only matters if a process dies, so a full disk here stops nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def started_in(cls, folder: Path) -> "Journal":
        """Also removes the journals of earlier runs that were killed."""
        for path in folder.glob("running-*"):
            owner = path.name.removeprefix("running-")
            if owner.isdecimal() and (int(owner) == os.getpid() or not psutil.pid_exists(int(owner))):
                cls(path).remove()
        journal = cls(folder.absolute() / f"running-{os.getpid()}")
        with contextlib.suppress(OSError):
            journal.path.mkdir()
        return journal

    def running(self, worker: int, case: Case) -> None:
        # In place, since replacing or emptying a file makes some file systems flush it.
        path = self.path / f"case-of-worker-{worker}.json"
        with contextlib.suppress(OSError), open(path, "r+b", opener=_creating) as file:
            file.write(files.dumps(case))
            file.truncate()

    def record(self, result: PropertyResult) -> None:
        name = hashlib.sha256(result.name.encode()).hexdigest()[:16]
        with contextlib.suppress(CannotTest):
            write_whole(self.path / f"{name}.result", msgspec.json.encode(result))

    def results(self) -> dict[str, PropertyResult]:
        found = [
            msgspec.json.decode(path.read_bytes(), type=PropertyResult) for path in self.path.glob("*.result")
        ]
        return {result.name: result for result in found}

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
