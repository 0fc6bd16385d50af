"""The report folder: report.json, the cases that it names, and what a run leaves there as it goes."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...strategies.cases import files
from ...strategies.cases.inputs import BadInput
from ...strategies.cases.types import Case
from ...strategies.cases.wording import describe
from ..results import Finding, PropertyResult
from ..targets import Target
from . import page, tables
from .disk import write_whole

FORMAT = 1
DEFAULT_REPORT = "conformance-report"


@dataclass(frozen=True)
class Run:
    target: Target
    device: str
    seed: int
    profile: str


class ReportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        try:
            (self.path / "cases").mkdir(parents=True, exist_ok=True)
            write_whole(self.path / ".writable", b"")
            (self.path / ".writable").unlink()
        except OSError as error:
            raise BadInput(f"cannot write a report to {self.path}: {error.strerror}") from None

    def save(self, case: Case) -> str:
        """Returns the file's path relative to the report. Cases from earlier runs stay."""
        name = f"cases/{files.case_id(case)}.json"
        write_whole(self.path / name, files.dumps(case))
        return name

    def _finding(self, name: str, finding: Finding) -> dict[str, Any]:
        found = finding.discrepancy
        return {
            "property": name,
            "kind": found.kind,
            "signature": found.signature,
            "message": found.message,
            "known": finding.known,
            "case": self.save(finding.case),
            "description": describe(finding.case),
            "pinned": finding.pinned,
            "confirmed": finding.confirmed,
            "seconds": finding.seconds,
            "after_cases": finding.after_cases,
            "picture": found.picture,
            "trace": found.trace,
        }

    def _property(self, result: PropertyResult) -> dict[str, Any]:
        shown = (
            "name",
            "verdict",
            "cases",
            "kernel_cases",
            "effective",
            "outcomes",
            "reasons",
            "error",
            "drift",
            "seconds",
        )
        entry = {name: msgspec.to_builtins(getattr(result, name)) for name in shown}
        return entry | {"error_case": result.error_case and self.save(result.error_case)}

    def publish(self, run: Run, results: list[PropertyResult], **further: Any) -> None:
        version = run.target.version
        report = {
            "format": FORMAT,
            "target": {
                "version": version and str(version),
                "path": str(run.target.root),
                "spec": run.target.spec,
            },
            "device": run.device,
            "seed": run.seed,
            "profile": run.profile,
            "environment": {name: value for result in results for name, value in result.environment.items()},
            "stand_ins": sorted({name for result in results for name in result.stand_ins}),
            "compiled_specialisations": len({name for result in results for name in result.compiled}),
            "fixed": sorted({name for result in results for name in result.fixed}),
            "properties": [self._property(result) for result in results],
            "findings": [
                self._finding(result.name, finding) for result in results for finding in result.findings
            ],
        } | further
        write_whole(self.path / "report.json", json.dumps(report, indent=1).encode() + b"\n")
        table = tables.of_one_run(report, self.path)
        page.write(table, self.path / "report.html")
        write_whole(self.path / "summary.md", tables.as_markdown(table).encode())


def _creating(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


class Journal:
    """What a run has so far, on disk: the case that each process is running, and each property's results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)

    def running(self, worker: int, case: Case) -> None:
        # In place, since replacing or emptying a file makes some file systems flush it.
        with open(self.path / f"case-of-worker-{worker}.json", "r+b", opener=_creating) as file:
            file.write(files.dumps(case))
            file.truncate()

    def record(self, result: PropertyResult) -> None:
        name = hashlib.sha256(result.name.encode()).hexdigest()[:16]
        write_whole(self.path / f"{name}.result", msgspec.json.encode(result))

    def results(self) -> list[PropertyResult]:
        found = [
            msgspec.json.decode(path.read_bytes(), type=PropertyResult) for path in self.path.glob("*.result")
        ]
        return sorted(found, key=lambda result: result.name)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
