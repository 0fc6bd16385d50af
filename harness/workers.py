"""One worker process, seen from outside."""

import contextlib
import re
import signal
import time
from multiprocessing.connection import Client
from pathlib import Path

import psutil

from ..strategies.cases.observations import Stop
from .errors import CannotTest, one_line
from .messages import Hello, Ready

_LONGEST_IMPORT = 600
_FRAME = re.compile(r'File "(?P<path>[^"]+)", line (?P<line>\d+) in (?P<function>\S+)')


class Worker:
    def __init__(self, home: Path, hello: Hello) -> None:
        self._home = home
        self._process: psutil.Process | None = None
        self.environment: dict[str, str] = {}
        try:
            self.connection = Client(str(home / "socket"))
            self.connection.send(hello)
        except OSError:
            raise self._never_started() from None

    def _never_started(self) -> CannotTest:
        with contextlib.suppress(OSError):
            logs = sorted(self._home.glob("*.log"), key=lambda path: path.stat().st_mtime)
            if lines := [line for path in logs for line in path.read_text(errors="replace").splitlines()]:
                return CannotTest(f"the process that imports SGLang died: {one_line(lines[-1])}")
        return CannotTest("the process that imports SGLang died")

    def await_ready(self) -> None:
        try:
            if not self.connection.poll(_LONGEST_IMPORT):
                raise CannotTest(f"importing SGLang took more than {_LONGEST_IMPORT} s")
            ready: Ready = self.connection.recv()
        except (EOFError, OSError):
            raise self._never_started() from None
        if ready.failure:
            raise CannotTest(ready.failure)
        self._process, self.environment = psutil.Process(ready.pid), ready.environment or {}

    def activity(self) -> tuple[float, bool]:
        """CPU seconds used so far, and whether the process wants more."""
        assert self._process
        try:
            return sum(self._process.cpu_times()[:2]), self._process.status() != psutil.STATUS_SLEEPING
        except psutil.Error:
            return 0.0, False

    def _read(self, suffix: str, wait: float) -> str:
        assert self._process
        path, deadline = self._home / f"{self._process.pid}.{suffix}", time.monotonic() + wait
        while True:
            text = path.read_text(errors="replace") if path.exists() else ""
            if text or time.monotonic() > deadline:
                return text
            time.sleep(0.01)

    def _stop(self, kind: str, what: str, rank: int) -> Stop:
        trace = self._read("log", 0)
        frame = next((match for match in _FRAME.finditer(trace) if "/sglang/" in match["path"]), None)
        where = f" in {frame['function']}" if frame else ""
        return Stop(kind, f"the process {what}{where}", f"{what}{where}", rank, trace=trace)  # type: ignore[arg-type]

    def death(self, rank: int) -> Stop:
        code = int(self._read("exit", 2) or 0)
        if code == -signal.SIGKILL:
            return Stop(
                "error", "a worker was killed from outside, most likely for lack of memory", "killed", rank
            )
        if "Traceback" in (log := self._read("log", 0)) and not code:
            return Stop(
                "error", f"a worker failed: {one_line(log.splitlines()[-1])}", "worker", rank, trace=log
            )
        return self._stop(
            "crash", f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with {code}", rank
        )

    def hang(self, rank: int) -> Stop:
        assert self._process
        with contextlib.suppress(psutil.Error):
            self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        return self._stop("hang", "made no progress", rank)

    def close(self) -> None:
        self.connection.close()
        if self._process:
            with contextlib.suppress(psutil.Error):
                self._process.kill()
