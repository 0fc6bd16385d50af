"""Lets pdb stop in a worker, a rank or an engine's process, on the terminal of the command that started them."""

import contextlib
import io
import os
import pdb
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any

import filelock
import torch

from ..stand_ins.usage import StandInError


@dataclass(frozen=True)
class _Terminal:
    # The fork server's folder, through which its processes take turns.
    home: Path
    # The descriptor of the command's standard input.
    input: int
    # The only rank that may stop. With None, the first to get there.
    rank: int | None


_terminal: _Terminal | None = None
# SGLang's output and logs are to be seen.
shows_output = False


def _rank() -> int:
    return int(torch.distributed.get_rank()) if torch.distributed.is_initialized() else 0


def _may_stop(terminal: _Terminal, at: str) -> bool:
    """One rank alone stops. Two would read each other's commands, or wait for each other."""
    claim = terminal.home / f"rank-at-{at}"
    with contextlib.suppress(FileExistsError):
        claim.symlink_to(str(_rank() if terminal.rank is None else terminal.rank))
    return int(claim.readlink().name) == _rank()


class _Session(pdb.Pdb):
    def __init__(self, terminal: _Terminal) -> None:
        # Unbuffered, so that no process takes the commands that are meant for a later stop.
        typed = io.FileIO(terminal.input, closefd=False)
        lines: Any = SimpleNamespace(readline=lambda: os.fsdecode(typed.readline()))
        super().__init__(stdin=lines, stdout=sys.stdout, nosigint=True)
        self.prompt, self._home = f"(Pdb rank {_rank()}) ", terminal.home

    @contextlib.contextmanager
    def _holding_the_terminal(self) -> Iterator[None]:
        """While the mark is there, nobody takes the wait for a hang."""
        with filelock.FileLock(self._home / "terminal.lock"):
            (mark := self._home / "stopped").touch()
            try:
                yield
            finally:
                mark.unlink()

    def interaction(self, *args: Any) -> None:
        with self._holding_the_terminal():
            super().interaction(*args)

    def set_quit(self) -> None:
        """The case runs on to its verdict, and nothing stops again. pdb's exception would pass for a crash."""
        (self._home / "quit").touch()
        self.clear_all_breaks()
        self.set_continue()


def _stop_at(frame: FrameType) -> None:
    if _terminal is None:
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        raise StandInError(f"there is a breakpoint at {place}, and only `replay --debug` can stop there")
    if not (_terminal.home / "quit").exists() and _may_stop(_terminal, "breakpoint"):
        _Session(_terminal).set_trace(frame)


def post_mortem(error: BaseException) -> None:
    if _terminal and not (_terminal.home / "quit").exists() and _may_stop(_terminal, "crash"):
        # An engine passes an exception on several times.
        with contextlib.suppress(FileExistsError):
            (_terminal.home / "crashed").touch(exist_ok=False)
            traceback.print_exception(error)
            session = _Session(_terminal)
            session.reset()
            session.interaction(None, error.__traceback__)


def log_level() -> str:
    return "info" if shows_output else "warning"


def install(home: Path, shown: bool, terminal: int | None, rank: int | None) -> None:
    """Without a `terminal`, a breakpoint is an error that says so."""
    global _terminal, shows_output
    _terminal, shows_output = None if terminal is None else _Terminal(home, terminal, rank), shown
    sys.breakpointhook = pdb.set_trace = lambda *_, **__: _stop_at(sys._getframe(1))
