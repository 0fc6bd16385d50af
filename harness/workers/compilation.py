"""Compiles the kernels that the interpreter ran. The interpreter accepts code that the compiler rejects."""

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from ...cases.inputs import read_toml
from ...cases.observations import Stop
from ...cases.types import Compilation
from .launcher import fork_server
from .messages import Hello, Job
from .pool import WorkerPool

_TRITON_MINIMUMS = Path(__file__).with_name("triton-minimums.toml")


def kernel_of(specialisation: str) -> str:
    return str(json.loads(specialisation)["kernel"])


def file_of(specialisation: str) -> str:
    """Relative to the `sglang` package."""
    return f"{json.loads(specialisation)['module'].partition('.')[2].replace('.', '/')}.py"


def branches_of(specialisation: str) -> tuple[object, ...]:
    """What decides which of a kernel's lines are compiled: its switches and the type of its first pointer."""
    record = json.loads(specialisation)
    switches = tuple(
        value for value in record["constants"].values() if value is None or isinstance(value, bool)
    )
    return record["kernel"], switches, next(iter(record["signature"].values()))


def unless_triton_is_too_old(stop: Stop, triton: str) -> Stop:
    for entry in read_toml(_TRITON_MINIMUMS, "table of Triton minimums")["construct"]:
        applies = re.fullmatch(entry["kernel"], stop.locus.kernel) and re.search(
            entry["error"], stop.trace + stop.message
        )
        if applies and Version(triton) < Version(entry["minimum"]):
            reason = f"environment mismatch: {stop.locus.kernel} needs Triton {entry['minimum']}, and this is {triton}"
            return Stop("absent", reason, environment_mismatch=True)
    return stop


class Compiler:
    """Starts on first use, since it needs an import of SGLang in which nothing is interpreted."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._stack = contextlib.ExitStack()
        self._pool: WorkerPool | None = None

    def first_failure(self, specialisations: Iterable[str], wanted: Compilation) -> Stop | None:
        chosen = sorted(record for record in specialisations if kernel_of(record) == wanted.kernel)
        if not chosen:
            return Stop("absent", f"the case does not launch {wanted.kernel} on this release")
        if self._pool is None:
            self._pool = WorkerPool(self._stack.enter_context(fork_server(self._root, "compiler")), Hello())
            self._stack.callback(self._pool.close)
        for record in {branches_of(record): record for record in chosen}.values():
            (worker,) = self._pool.take(1)
            try:
                worker.connection.send(Job("compile", (record, wanted.architecture)))
                stop: Stop | None = worker.connection.recv()
            except (EOFError, OSError):
                stop = Stop("error", f"Triton's compiler died on {wanted.kernel}: {worker.death(0).message}")
                self._pool.close()
            if stop:
                return stop
        return None

    def close(self) -> None:
        self._stack.close()
        self._pool = None
