"""Run the properties."""

import argparse
import os
import sys
from pathlib import Path

from ..harness import errors, suite

_OPTIONS = (
    "--sglang SPEC, --device cpu|cuda, --profile smoke|ci|nightly|gpu, --seed N, --report-dir DIR, --no-known, "
    "--no-pinned, --known FILE, --shapes FILE, --minutes N, --scale N, --compile-for ARCH, "
    "and pytest's own, such as -n, -k, -x and --junitxml"
)
# Each worker may run eight ranks at once.
_MOST_WORKERS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("passed_on", nargs="*", metavar="OPTION", help=_OPTIONS)


def _chooses_workers(words: list[str]) -> bool:
    return any(word.startswith(("-n", "--numprocesses", "--tx", "--dist", "--pdb", "--co")) for word in words)


def execute(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands start faster.
    import pytest

    words = arguments.passed_on
    cores = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    workers = [] if _chooses_workers([w for w in words if not w.startswith("--comp")]) else [f"-n{cores}"]
    # As under `pytest`, a module in the working folder must not shadow one of ours or of SGLang's.
    sys.path[:] = [
        entry for entry in sys.path if Path(entry).resolve() != Path.cwd() or "site-packages" in entry
    ]
    status = int(pytest.main([*suite.PYTEST_ARGUMENTS, *workers, *words]))
    if status == pytest.ExitCode.USAGE_ERROR:
        return errors.BAD_USAGE
    return (
        errors.CANNOT_TEST
        if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED)
        else status
    )
