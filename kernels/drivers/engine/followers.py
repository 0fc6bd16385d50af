"""Waits for the ranks that no socket holds, such as a pipeline's later stage, to catch up with their leader.

Otherwise the step at which such a rank dies would be a matter of timing, and would differ from the base's.
A barrier could deadlock a pipeline. A rank that sleeps has done all that it can without its leader.
"""

import contextlib
import os
import time
from pathlib import Path

_MOST_SECONDS = 5
_SECONDS_BETWEEN_LOOKS = 0.0005
# Running, and waiting for a disk.
_BUSY = (b"R", b"D")


def _is_busy(pid: int) -> bool:
    """psutil would take longer over one look than a rank takes over an iteration."""
    with contextlib.suppress(OSError):
        for thread in os.scandir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                if Path(thread.path, "stat").read_bytes().rpartition(b") ")[2].startswith(_BUSY):
                    return True
    return False


def wait_until_asleep(pids: list[int]) -> bool:
    """False if they never are, as when a rank polls for its leader's next word."""
    deadline, quiet_looks = time.monotonic() + _MOST_SECONDS, 0
    # In one look, a thread may wake another that has been looked at already.
    while quiet_looks < 2:
        if not any(map(_is_busy, pids)):
            quiet_looks += 1
        elif time.monotonic() > deadline:
            return False
        else:
            quiet_looks = 0
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    return True
