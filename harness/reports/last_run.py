"""What failed in the last run that wrote to the same report folder."""

import contextlib
import json
from pathlib import Path

from ...cases import limits
from ...cases.inputs import BadInput
from ...cases.types import Case


def failures(folder: Path, device: str) -> dict[str, list[Case]]:
    """By the name of each property that failed or could not be tested, the cases of its findings.

    Call it once the new run has put that report aside. One that cannot be read has no failures.
    """
    failed: dict[str, list[Case]] = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        report = json.loads((folder / "earlier-report.json").read_bytes())
        if report["profile"] not in ("check", "replay"):
            failed = {
                str(p["name"]): [] for p in report["properties"] if p["verdict"] in ("finding", "error")
            }
        for finding in report["findings"]:
            if finding["property"] in failed and not finding["allowed"]:
                with contextlib.suppress(BadInput):
                    failed[finding["property"]].append(limits.load_runnable(folder / finding["case"], device))
    return failed
