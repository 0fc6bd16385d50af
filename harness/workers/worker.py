"""One worker process, seen from outside."""

import contextlib
import math
import re
import signal
import time
from multiprocessing.connection import Client
from pathlib import Path

import psutil

from ...cases.observations import Locus, Stop, StopKind
from ..errors import CannotTest, how_it_ended, one_line
from .messages import Hello, Ready

_LONGEST_IMPORT = 600
_FRAME = re.compile(r'File "(?P<path>[^"]+)", line (?P<line>\d+) in (?P<function>\S+)')
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def _read_when_written(path: Path, wait: float) -> str:
    deadline = time.monotonic() + wait
    while True:
        with contextlib.suppress(OSError):
            if text := path.read_text(errors="replace"):
                return text
        if time.monotonic() >= deadline:
            return ""
        time.sleep(0.01)


def _killed(code: int) -> str:
    hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
    return f"was killed from outside by {signal.Signals(-code).name}{hint}"


def _last_error(log: str) -> str | None:
    """The exception of the log's last traceback. Any other line may be a progress bar."""
    found = re.findall(r"^Traceback .*\n(?: .*\n)+(\S.*)", log, re.MULTILINE)
    return one_line(found[-1]) if found else None


class Worker:
    def __init__(self, home: Path, hello: Hello) -> None:
        self._home = home
        self._process: psutil.Process | None = None
        self.environment: dict[str, str] = {}
        self.reached_on_import = frozenset[int]()
        try:
            self.connection = Client(str(home / "socket"))
            self.connection.send(hello)
        except OSError:
            raise self._never_started() from None

    def _server_death(self, wait: float) -> str | None:
        code = _read_when_written(self._home / "server.exit", wait)
        if not code:
            return None
        if -int(code) in _FROM_OUTSIDE:
            return f"the process that imports SGLang {_killed(int(code))}"
        cause = _last_error(_read_when_written(self._home / "server.log", 0))
        return f"the process that imports SGLang {how_it_ended(int(code))}" + (f": {cause}" if cause else "")

    def _never_started(self) -> CannotTest:
        if death := self._server_death(wait=2):
            return CannotTest(death)
        with contextlib.suppress(OSError):
            for log in sorted(self._home.glob("[0-9]*.log"), key=lambda path: -path.stat().st_mtime):
                if cause := _last_error(log.read_text(errors="replace")):
                    return CannotTest(f"a worker failed to start: {cause}")
        return CannotTest("a worker died as it started")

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
        self.reached_on_import = ready.reached

    def activity(self) -> tuple[float, bool]:
        """CPU seconds used so far by the process and those that it has started, and whether any wants more."""
        assert self._process
        seconds, is_busy = 0.0, False
        with contextlib.suppress(psutil.Error):
            for process in (self._process, *self._process.children(recursive=True)):
                seconds += sum(process.cpu_times()[:4])
                is_busy |= process.status() not in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE)
        return seconds, is_busy

    def seconds_since_a_heartbeat(self) -> float:
        assert self._process
        heart = self._home / f"{self._process.pid}.heartbeat"
        return time.time() - heart.stat().st_mtime if heart.exists() else math.inf

    def _read(self, suffix: str, wait: float) -> str:
        assert self._process
        return _read_when_written(self._home / f"{self._process.pid}.{suffix}", wait)

    def _stop(self, kind: StopKind, what: str, rank: int, exit_code: int | None = None) -> Stop:
        trace = self._read("log", 0)
        functions = (frame["function"] for frame in _FRAME.finditer(trace) if "/sglang/" in frame["path"])
        locus = Locus(aspect=what, function=next(functions, ""), exit_code=exit_code)
        return Stop(kind, f"the process {locus}", rank=rank, trace=trace, locus=locus)

    def death(self, rank: int) -> Stop:
        recorded, log = self._read("exit", 2), self._read("log", 0)
        if not recorded:
            # The fork server keeps that record. Without it, nothing says that SGLang is to blame.
            return Stop("error", self._server_death(wait=0) or "a worker vanished", rank=rank)
        code = int(recorded)
        if -code in _FROM_OUTSIDE:
            return Stop("error", f"a worker {_killed(code)}", rank=rank)
        if not code and (cause := _last_error(log)):
            return Stop("error", f"a worker failed: {cause}", rank=rank, trace=log)
        return self._stop("crash", how_it_ended(code), rank, code)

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
