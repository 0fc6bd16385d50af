"""Clears an earlier run's report away. It imports next to nothing, since it is the first thing that a run does."""

import contextlib
import json
from pathlib import Path

DEFAULT_REPORT = "conformance-report"


def _has_results(report: Path) -> bool:
    try:
        return bool(json.loads(report.read_bytes())["properties"])
    except (ValueError, LookupError, TypeError):
        return False


def _remove(folder: Path, *names: str) -> None:
    for name in names:
        # A folder that cannot be written to is told of once the new report is due.
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def clear_report(folder: Path) -> None:
    """The last results are kept under another name, so that a mistyped flag loses none."""
    with contextlib.suppress(OSError):
        if _has_results(folder / "report.json"):
            (folder / "report.json").replace(folder / "earlier-report.json")
    _remove(folder, "report.json", "summary.md", "report.html")


def clear_matrix(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / "matrix.html").replace(folder / "earlier-matrix.html")
    _remove(folder, "matrix.md")
