"""Shares out a machine's GPUs among pytest workers, those of other runs included."""

import contextlib
import fcntl
import functools
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import CannotTest

_LIST_THEM = """
import ctypes
cuda, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if not (cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))):
    for device in range(count.value):
        cuda.cuDeviceGetUuid_v2(uuid, device)
        print(uuid.raw.hex())
"""


@functools.cache
def visible() -> tuple[str, ...]:
    """Their UUIDs. Asks a child process, since the answer depends on CUDA_VISIBLE_DEVICES as only CUDA reads it."""
    result = subprocess.run([sys.executable, "-c", _LIST_THEM], capture_output=True, text=True, check=False)
    if result.returncode or not result.stdout:
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if chosen is None else f" (CUDA_VISIBLE_DEVICES is {chosen!r})"
        raise CannotTest(f"--device cuda needs an NVIDIA GPU, and none is visible{hint}")
    return tuple(result.stdout.split())


def locks_of_this_machine() -> Path:
    """One for all of the user's runs, since remote workers share nothing else. TMPDIR may differ among them."""
    folder = Path(f"/tmp/lora-conformance-gpus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def placement(ranks: int, home: int, count: int) -> tuple[int, ...]:
    """A GPU for each rank if there are enough, else the worker's own for all. Numbers count visible GPUs."""
    home %= count
    if ranks > count:
        return (home,) * ranks
    # Aligned blocks overlap as little as they can.
    first = min(home // ranks * ranks, count - ranks)
    return tuple(range(first, first + ranks))


class GpuPool:
    def __init__(self, locks: Path, home: int, uuids: Sequence[str]) -> None:
        self._locks, self._home, self._uuids = locks, home, uuids

    @contextlib.contextmanager
    def lease(self, ranks: int, is_large: bool = False) -> Iterator[tuple[int, ...]]:
        """Two NCCL worlds on the same GPUs can block each other, so each has its GPUs to itself.

        Large cases take turns with each other, since a few of them would fill a card.
        Everyone locks in rising order, which rules out a deadlock. A lock dies with its process.
        """
        gpus = placement(ranks, self._home, len(self._uuids))
        mode = fcntl.LOCK_EX if len(set(gpus)) > 1 else fcntl.LOCK_SH
        with contextlib.ExitStack() as stack:
            for uuid in sorted({self._uuids[gpu] for gpu in gpus}):
                if is_large:
                    fcntl.flock(stack.enter_context((self._locks / f"{uuid}.large").open("a")), fcntl.LOCK_EX)
                fcntl.flock(stack.enter_context((self._locks / uuid).open("a")), mode)
            yield gpus
