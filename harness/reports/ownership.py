"""Takes a report folder over for one run, and touches only what the suite wrote there.

It imports next to nothing, since it is the first thing that a run does.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...cases.inputs import BadInput

DEFAULT_REPORT = "conformance-report"
OF_A_RUN = ("report.json", "summary.md", "report.html", "earlier-report.json")
OF_A_MATRIX = ("matrix.html", "matrix.md", "earlier-matrix.html")
_SEAL = b"<!-- written by lora-conformance "
# Pages that were stored without a seal are known by their words.
_UNSEALED = {
    "summary.md": rb"\*\*((Passed|Interrupted)\.|(Failed|Not \w+|PASS|FAIL|REFUSED): |Could not test |COULD NOT )",
    "report.html": rb"<!doctype html>.{0,250}<title>LoRA conformance of SGLang",
    "matrix.html": rb"<!doctype html>.{0,250}<title>SGLang LoRA findings by release",
    "matrix.md": rb"(?s).*\nX finding, k known finding, [^\n]*\n\Z",
    "run.log": rb"=+ test session starts|lora-conformance: |\Z",
}
_held: set[Path] = set()


def sealed(page: bytes) -> bytes:
    """Adds a last line, by which a later run can tell that the page is the suite's and unedited."""
    return page + _SEAL + hashlib.sha256(page).hexdigest()[:16].encode() + b" -->\n"


def _report_in(path: Path) -> dict[str, Any]:
    """Empty if the file is no report."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
        report: dict[str, Any] = json.loads(path.read_bytes())
        if report.keys() >= {"format", "target", "properties", "findings"}:
            return report
    return {}


def _is_ours(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    if path.suffix == ".json":
        return bool(_report_in(path))
    content = path.read_bytes()
    if _SEAL in content:
        return content == sealed(content.rpartition(_SEAL)[0])
    lacks_its_report = path.name == "summary.md" and not _report_in(path.with_name("report.json"))
    return not lacks_its_report and bool(re.match(_UNSEALED[path.name.removeprefix("earlier-")], content))


def require_ours(folder: Path, names: tuple[str, ...]) -> None:
    for path in (folder / name for name in names):
        if os.path.lexists(path) and not _is_ours(path):
            raise BadInput(
                f"the suite did not write {path}, or it was edited since; move it, or give another --report-dir"
            )


def _clear(folder: Path, names: tuple[str, ...]) -> None:
    """The last results are kept under another name, so that a mistyped flag loses none."""
    results, *pages, kept = (folder / name for name in names)
    # A folder that cannot be written to is told of once the new report is due.
    with contextlib.suppress(OSError):
        for page in pages:
            page.unlink(missing_ok=True)
        if results.suffix == ".json" and not _report_in(results).get("properties"):
            results.unlink()
        else:
            results.replace(kept)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, so it leaves no file, and it ends with the process."""
    with contextlib.ExitStack() as stack:
        if (real := folder.resolve()) not in _held:
            try:
                descriptor = os.open(real, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                cause = (
                    "another run is writing there" if isinstance(error, BlockingIOError) else error.strerror
                )
                raise BadInput(f"cannot use {folder}: {cause}; give another --report-dir") from None
            _held.add(real)
            stack.callback(_held.remove, real)
        yield


@contextlib.contextmanager
def taken_over(folder: Path, names: tuple[str, ...]) -> Iterator[None]:
    """Clears the earlier results away, and keeps other runs out until the block ends."""
    with _locked(folder):
        require_ours(folder, names)
        _clear(folder, names)
        yield
