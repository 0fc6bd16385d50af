"""What a run has so far, on disk: the case that each process is running, and each property's results."""

import contextlib
import hashlib
import os
import re
import secrets
from pathlib import Path

import msgspec

from ...cases import files
from ...cases.types import Case
from ..errors import CannotTest
from ..search.results import PropertyResult
from .disk import write_whole

_MARK = ".journal"
# A half-written file has a dot before its name, and a thread's number after it.
_OWN_FILE = re.compile(rf"{re.escape(_MARK)}|case-of-worker-\d+\.json|\.?[0-9a-f]{{16}}\.result(\.\d+)?")


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


class Journal:
    """It only matters if a process dies, so a full disk here stops nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read: dict[Path, tuple[object, PropertyResult]] = {}

    @classmethod
    def started_in(cls, folder: Path) -> "Journal":
        """Starts a journal in a folder that this run has taken over. Any other there is a killed run's."""
        for path in folder.glob("running-*"):
            cls(path).remove()
        journal = cls(folder.absolute() / f"running-{secrets.token_hex(4)}")
        with contextlib.suppress(OSError):
            journal.path.mkdir()
            (journal.path / _MARK).touch()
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

    def _result_in(self, path: Path) -> PropertyResult:
        """Two threads may ask at once, so nothing iterates over what has been read."""
        version = (stat := path.stat()).st_ino, stat.st_mtime_ns, stat.st_size
        if path not in self._read or self._read[path][0] != version:
            self._read[path] = version, msgspec.json.decode(path.read_bytes(), type=PropertyResult)
        return self._read[path][1]

    def results(self) -> dict[str, PropertyResult]:
        return {result.name: result for result in map(self._result_in, self.path.glob("*.result"))}

    def remove(self) -> None:
        """Removes the folder, unless it holds anything that is not a journal's."""
        with contextlib.suppress(OSError):
            paths = [] if self.path.is_symlink() else list(self.path.iterdir())
            if paths and all(_OWN_FILE.fullmatch(path.name) for path in paths):
                for path in paths:
                    path.unlink()
                self.path.rmdir()
