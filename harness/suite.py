"""Runs the properties from outside pytest: in this process, or in a child that hands back its report."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from ..cases.inputs import BadInput
from . import errors, interrupts
from .reports import ownership

_PROPERTIES = Path(__file__).resolve().parents[1] / "conformance"
# No bare path is among them, since xdist would want to copy it to remote workers.
PYTEST_ARGUMENTS = (f"--config-file={_PROPERTIES / 'installed.ini'}", f"--rootdir={_PROPERTIES}")
# Each worker may run eight ranks at once.
_MOST_WORKERS = 8
_TAKE_A_VALUE = (
    "--sglang",
    "--base",
    "--report-dir",
    "-k",
    "--profile",
    "--model",
    "--adapter",
    "--shared-folder",
)


def _chooses_workers(word: str) -> bool:
    flags = ("-n", "--numprocesses", "--tx", "--dist", "--pdb", "--co", "--server")
    # Several workers' output would be mixed up.
    return word in ("-s", "--capture=no") or (
        word.startswith(flags) and not word.startswith(("--compile-for", "--color", "--code"))
    )


def _for_files(words: Sequence[str]) -> list[str]:
    """A user's own tests get their conftest.py and pytest's account of an assertion. Ours start faster without."""
    paths = [
        Path(word.partition("::")[0])
        for before, word in itertools.pairwise(["", *words])
        if before not in _TAKE_A_VALUE
    ]
    if any(path.suffix == ".py" or path.is_dir() for path in paths):
        return ["--rootdir=.", "--confcutdir=."]
    return ["--assert=plain", "--noconftest"]


def run(words: Sequence[str]) -> int:
    """Returns the exit code."""
    # Imported here, so that the other commands start faster.
    import pytest

    class OneLineUsageErrors:
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_cmdline_parse(self) -> Generator[None, Any, Any]:
            try:
                return (yield)
            except pytest.UsageError as error:
                # The line with the cause stands between the usage and where the configuration is.
                cause = str(error).partition(": error: ")[2].partition("\n  inifile:")[0] or str(error)
                raise BadInput(f"{cause} (see `lora-conformance run --help`)") from None

    cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    workers = [] if any(map(_chooses_workers, words)) else [f"-n{cores}"]
    # As under `pytest`, a module in the working folder must not shadow one of ours or of SGLang's.
    sys.path[:] = [
        entry for entry in sys.path if Path(entry).resolve() != Path.cwd() or "site-packages" in entry
    ]
    status = int(
        pytest.main([*PYTEST_ARGUMENTS, *_for_files(words), *workers, *words], plugins=[OneLineUsageErrors()])
    )
    if status == pytest.ExitCode.USAGE_ERROR:
        return errors.BAD_USAGE
    if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED):
        return errors.CANNOT_TEST
    return status


def run_command(options: Sequence[str], folder: Path) -> list[str]:
    command = [sys.executable, "-P", "-m", "lora_conformance.cli.main", "run"]
    return [*command, f"--report-dir={folder}", *options]


def report_of(options: Sequence[str], folder: Path, stop: threading.Event | None = None) -> dict[str, Any]:
    """Runs the properties in a child that cannot outlast this process. Its report and its log go to `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    with ownership.taken_over(folder, ownership.OF_A_RUN):
        ownership.require_ours(folder, ("run.log",))
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), f"--report-dir={folder}", *options]
    with (folder / "run.log").open("wb") as log:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while child.poll() is None:
                if (stop or threading.Event()).wait(0.1):
                    raise KeyboardInterrupt
        finally:
            child.terminate()
            child.wait()
    if child.returncode == errors.INTERRUPTED:
        raise KeyboardInterrupt
    path = folder / "report.json"
    report: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {"exit_code": None}
    if report["exit_code"] is None:
        raise errors.CannotTest(f"the run {errors.how_it_ended(child.returncode)} before it had finished")
    if report["error"]:
        raise (BadInput if report["exit_code"] == errors.BAD_USAGE else errors.CannotTest)(report["error"])
    if not report["properties"]:
        raise BadInput("-k selects no property; `lora-conformance run --collect-only -q` lists them")
    return report


if __name__ == "__main__":
    with interrupts.taken_over(for_good=True):
        interrupts.end_with_parent(int(sys.argv[1]), signal.SIGTERM)
        sys.exit(run(sys.argv[2:]))
