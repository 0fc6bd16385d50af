"""The report folder: report.json, its two pages, and the cases that they name."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ...cases import files
from ...cases.inputs import BadInput
from ...cases.types import Case
from ...cases.wording import describe
from .. import errors, interrupts
from ..change import Change
from ..change.reach import Reach, where
from ..known import NONE, KnownFindings
from ..search.results import Finding, PropertyResult
from ..server.options import Survey
from ..targets import Target
from ..targets.base import Base
from . import changes, ownership, run_summary, timeline
from .disk import write_together, write_whole
from .story import Story

FORMAT = 1
_ENDINGS = {
    None: "Not finished: the run is still going, or was killed. This is what it had so far.",
    errors.CONFORMS: "Passed.",
    errors.FINDING: "Failed: there is a finding.",
    errors.BAD_USAGE: "Not run: bad usage or input.",
    errors.CANNOT_TEST: "Could not test everything, so this is no pass.",
    errors.INTERRUPTED: "Interrupted. This is what the run had so far.",
}
# The report gives these for the run as a whole, and a result's other fields for each property.
_OF_THE_RUN = (
    "findings",
    "lost",
    "known_faults",
    "fixes",
    "base_obstacle",
    "stand_ins",
    "compiled",
    "environment",
    "reached",
    "tested",
    "untested_models",
    "routes",
    "tested_routes",
)


@dataclass
class Run:
    """What there is to tell of a run. It is filled in as the run goes on."""

    # What --sglang says, and the target that this comes to.
    spec: str | None
    device: str
    seed: int
    profile: str
    target: Target | None = None
    results: list[PropertyResult] = field(default_factory=list)
    # Properties that were selected, and have not come to an end.
    unfinished: list[str] = field(default_factory=list)
    # None until the run is over.
    exit_code: int | None = None
    # Why the run as a whole was cut short.
    error: str | None = None
    # Further fields of the report.
    extra: dict[str, Any] = field(default_factory=dict)
    base: Base = field(default_factory=Base)
    known: KnownFindings = NONE
    change: Change = field(default_factory=Change)
    seeks_all_of_lora: bool = False
    # Changed statements that never ran are all that keeps it from passing.
    fails_on_unreached: bool = False
    server: Survey | None = None

    @property
    def is_idle(self) -> bool:
        """It is for a change, and that is to nothing that runs."""
        return self.profile == "change" and self.base.target is not None and not self.change.files

    def reach(self) -> Reach:
        return Reach(self.change, self.results, self.target.root if self.target else Path(), self.device)

    @property
    def base_obstacle(self) -> str | None:
        return self.base.obstacle or next((r.base_obstacle for r in self.results if r.base_obstacle), None)

    @property
    def verdict(self) -> str:
        if "check" in self.extra:
            return str(self.extra["check"]["verdict"])
        is_allowed = all(finding.is_allowed for result in self.results for finding in result.findings)
        if self.exit_code == errors.FINDING and is_allowed and any(r.assertion for r in self.results):
            return "Failed: an assertion in a test does not hold."
        if self.fails_on_unreached and not self.error:
            missed = changes.counted(self.reach().own_missed, "changed statement")
            return f"Not tested: {missed} of LoRA's own code never ran, so this is no pass."
        if self.exit_code == errors.CONFORMS and self.is_idle:
            return "Passed. Nothing that runs has changed, so no case was run."
        if self.exit_code == errors.CONFORMS and self.server:
            return "Passed, as far as it was tested." if self.server.untested else _ENDINGS[self.exit_code]
        if self.exit_code == errors.CONFORMS and self.profile != "replay":
            return f"{_ENDINGS[self.exit_code]} {changes.allowed_line(self.results, self.known)}"
        return _ENDINGS[self.exit_code]

    def base_note(self) -> str | None:
        """The first thing to say: what the target changed, or why that is not known."""
        if self.base_obstacle:
            return f"The base cannot be had, so the known findings alone decide: {self.base_obstacle}"
        if self.base.target is None:
            return self.base.floor_obstacle
        if self.is_idle:
            return None
        if self.base.is_the_same:
            return "The target is the same as its base, so the known findings alone decide."
        reach = self.reach()
        ran = f"{reach.run} of {changes.counted(reach.counted, 'changed statement')} ran."
        return f"{changes.headline(self.results, self.base.target.name)} {ran}"

    def server_notes(self) -> list[str]:
        return [f"not tested: {gap}" for gap in self.server.untested] if self.server else []

    def cut_short(self, error: BaseException) -> None:
        """The first cause stands. What fails after it is its effect."""
        if self.error is not None:
            return
        self.exit_code, self.error = errors.exit_code_for(error), errors.cause_of(error)
        if self.exit_code == errors.CANNOT_TEST and any(r.verdict == "finding" for r in self.results):
            # What could not be tested takes nothing away from a confirmed finding.
            self.exit_code = errors.FINDING


def _described(target: Target | None, spec: str | None = None) -> dict[str, str | None]:
    version = str(target.version) if target and target.version else None
    return {
        "version": version,
        "path": str(target.root) if target and target.root != Path() else None,
        "spec": target.spec if target else spec,
    }


def _notes(run: Run) -> list[str]:
    """What both pages say below the run's ending."""
    notes = [run.base_note(), *changes.notes(run.results), *run.server_notes()]
    if run.results:
        notes.append(changes.cases_line(run.results))
    return [note for note in notes if note]


class ReportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        # What was published last.
        self.story: Story | None = None

    def create(self) -> None:
        try:
            (self.path / "cases").mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise BadInput(f"cannot write a report to {self.path}: {error.strerror}") from None

    @contextlib.contextmanager
    def taken_over(self, names: tuple[str, ...] = ownership.OF_A_RUN) -> Iterator[None]:
        ownership.require_ours(self.path, names)
        self.create()
        with ownership.taken_over(self.path, names):
            yield

    @contextlib.contextmanager
    def reporting(self, run: Run) -> Iterator[None]:
        """Publishes the run however the block ends. The block sets `run.exit_code`."""
        with self.taken_over():
            try:
                self.publish(run)
                yield
                interrupts.hold()
            except BaseException as error:
                run.cut_short(error)
                with contextlib.suppress(errors.CannotTest):
                    self.publish(run)
                raise
            self.publish(run)

    def save(self, case: Case) -> str:
        """Returns the file's path relative to the report. Earlier runs' cases stay, and so do edits to them."""
        stem, data = f"cases/{files.case_id(case)}", files.dumps(case)
        for name in itertools.chain([f"{stem}.json"], (f"{stem}-{n}.json" for n in itertools.count(2))):
            if not (path := self.path / name).exists():
                write_whole(path, data)
            if path.is_file() and path.read_bytes() == data:
                break
        return name

    def _finding(self, name: str, finding: Finding, run: Run) -> dict[str, Any]:
        found, entry = finding.failure, run.known.entry(finding.known)
        return {
            "property": name,
            "kind": found.kind,
            "signature": found.signature,
            "message": found.message,
            "known": finding.known,
            "standing": finding.standing,
            "allowed": finding.is_allowed,
            "on_base": finding.on_base or None,
            "effect": entry and entry.effect,
            "cause": entry and msgspec.to_builtins(entry.cause),
            "case": self.save(finding.case),
            "description": describe(finding.case),
            "pinned": finding.pinned,
            "confirmed": finding.confirmed,
            "seconds": finding.seconds,
            "after_cases": finding.after_cases,
            "picture": found.picture,
            "trace": found.trace,
            "warnings": found.warnings,
            "summary": entry and entry.summary,
            "workaround": entry and entry.workaround,
            "timeline": msgspec.to_builtins(timeline.of(finding.case, found.step)),
            "changed_statements": [where(run.change.statements[number]) for number in finding.statements],
            "suspects": finding.suspects,
        }

    def _findings(self, run: Run) -> list[dict[str, Any]]:
        found = [(result.name, finding) for result in run.results for finding in result.findings]
        positions = {id(finding): position for position, (_, finding) in enumerate(found)}
        firsts = {
            id(other): positions[id(first)]
            for first, *others in changes.faults(run.results)
            for other in others
        }
        return [self._finding(name, one, run) | {"same_fault_as": firsts.get(id(one))} for name, one in found]

    def _property(self, result: PropertyResult) -> dict[str, Any]:
        own = {name: value for name, value in vars(result).items() if name not in _OF_THE_RUN}
        entry: dict[str, Any] = msgspec.to_builtins(own)
        return entry | {"error_case": result.error_case and self.save(result.error_case)}

    def publish(self, run: Run) -> None:
        results, fixes, reach = run.results, changes.fixes(run.results), run.reach()
        report = {
            "format": FORMAT,
            "exit_code": run.exit_code,
            "verdict": run.verdict,
            "interrupted": run.exit_code is None or run.error is not None,
            "error": run.error,
            "target": _described(run.target, run.spec),
            "base": _described(run.base.target) if run.base.target and not run.base_obstacle else None,
            "base_obstacle": run.base_obstacle,
            "counts": changes.totals(results),
            "lost": changes.lost(results),
            "device": run.device,
            "seed": run.seed,
            "profile": run.profile,
            "environment": {name: value for result in results for name, value in result.environment.items()},
            "stand_ins": sorted({name for result in results for name in result.stand_ins}),
            "untested_routes": changes.untested_routes(results),
            "compiled_specialisations": len({name for result in results for name in result.compiled}),
            "fixed": [fix.id for fix in fixes if not fix.in_part],
            "fixed_in_part": [fix.id for fix in fixes if fix.in_part],
            "properties": [self._property(result) for result in results],
            "unfinished": run.unfinished,
            "findings": self._findings(run),
            "change": reach.as_record(run.exit_code is not None)
            if run.base.target and not run.base_obstacle
            else None,
            "never_entered": reach.never_entered() if run.seeks_all_of_lora else None,
            "server": msgspec.to_builtins(run.server),
        } | run.extra
        story = self.story = Story(report, _notes(run), self.path)
        page = story.as_html().encode(errors="backslashreplace")
        write_together(
            {
                self.path / "report.json": json.dumps(report, indent=1).encode() + b"\n",
                self.path / "report.html": ownership.sealed(page),
                self.path / "summary.md": ownership.sealed(f"{run_summary.as_markdown(story)}\n".encode()),
            }
        )
