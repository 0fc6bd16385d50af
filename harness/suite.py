"""Runs the properties from outside pytest."""

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..strategies.cases.inputs import BadInput
from . import errors

_PROPERTIES = Path(__file__).resolve().parents[1] / "conformance"
# No bare path is among them, since xdist would want to copy it to remote workers.
PYTEST_ARGUMENTS = (f"--config-file={_PROPERTIES / 'installed.ini'}", f"--rootdir={_PROPERTIES}")


def run_command(options: Sequence[str], folder: Path) -> list[str]:
    return [
        sys.executable,
        "-P",
        "-m",
        "lora_conformance.cli.main",
        "run",
        f"--report-dir={folder}",
        *options,
    ]


def report_of(options: Sequence[str], folder: Path, stop: threading.Event | None = None) -> dict[str, Any]:
    """Runs `lora-conformance run` in a child process, with its output in `folder`, and returns its report."""
    folder.mkdir(parents=True, exist_ok=True)
    report, log = folder / "report.json", folder / "run.log"
    report.unlink(missing_ok=True)
    command = run_command(options, folder)
    with log.open("wb") as output:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            while child.poll() is None:
                if (stop or threading.Event()).wait(0.1):
                    raise KeyboardInterrupt
        finally:
            child.terminate()
            child.wait()
    if child.returncode == errors.INTERRUPTED:
        raise KeyboardInterrupt
    lines = log.read_text(errors="replace").strip().splitlines() or [f"the run ended with {child.returncode}"]
    cause = next((line for line in lines if line.startswith(("ERROR:", "Exit:"))), lines[-1])
    if child.returncode == errors.BAD_USAGE:
        raise BadInput(cause.partition(": ")[2] or cause)
    if not report.exists():
        raise errors.CannotTest(cause)
    document: dict[str, Any] = json.loads(report.read_text())
    return document
