"""Shares out a machine's GPUs among pytest workers."""

import contextlib
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import CannotTest


def visible_count() -> int:
    """Asks a child process, since the answer depends on CUDA_VISIBLE_DEVICES as only CUDA reads it."""
    script = (
        "import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); count = ctypes.c_int()\n"
        "print(0 if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    if result.returncode or not int(result.stdout):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        raise CannotTest(f"--device cuda needs an NVIDIA GPU, and none is visible{hint}")
    return int(result.stdout)


def placement(ranks: int, home: int, count: int) -> tuple[int, ...]:
    """A GPU for each rank if there are enough, else the worker's own for all. Numbers count visible GPUs."""
    home %= count
    if ranks > count:
        return (home,) * ranks
    # Aligned blocks overlap as little as they can.
    first = min(home // ranks * ranks, count - ranks)
    return tuple(range(first, first + ranks))


class GpuPool:
    def __init__(self, locks: Path, home: int, count: int) -> None:
        self._locks, self._home, self._count = locks, home, count

    @contextlib.contextmanager
    def lease(self, ranks: int) -> Iterator[tuple[int, ...]]:
        """Two NCCL worlds on the same GPUs can block each other, so each has its GPUs to itself.

        Everyone locks in rising order, which rules out a deadlock. A lock dies with its process.
        """
        gpus = placement(ranks, self._home, self._count)
        mode = fcntl.LOCK_EX if len(set(gpus)) > 1 else fcntl.LOCK_SH
        with contextlib.ExitStack() as stack:
            for gpu in sorted(set(gpus)):
                fcntl.flock(stack.enter_context((self._locks / f"gpu{gpu}.lock").open("a")), mode)
            yield gpus
