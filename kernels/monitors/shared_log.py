"""Notes that a worker and all its forks append to. They outlast a process that is killed."""

import fcntl
import os


class SharedLog:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        """Parts this process, and its later forks, from the notes of the one that it was forked from."""
        self._file = os.memfd_create("notes")
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)

    def append(self, note: bytes) -> None:
        os.write(self._file, note)

    def take(self) -> bytes:
        notes = os.pread(self._file, os.fstat(self._file).st_size, 0)
        os.ftruncate(self._file, 0)
        return notes
