"""What both pages of a run tell, in their order: the verdict, what changed, and the findings by effect."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .. import errors
from ..known import EFFECTS
from . import text, timeline
from .changes import counted
from .page import PAGES

Record = dict[str, Any]
# For a finding with no entry, its kind is all that tells of its effect.
_BY_KIND = {"crash": "crashes", "out-of-bounds": "crashes", "does-not-compile": "crashes", "hang": "hangs"}
_BY_KIND |= {"broken-import": "crashes", "refusal": EFFECTS["fails-request"]}
_WORST_FIRST = [EFFECTS["silently-wrong"], "crashes", "hangs", *list(EFFECTS.values())[1:]]
_STANDINGS = {"regression": "regression", "changed": "changed fault", "new": "new", "inherited": "inherited"}


def effect_of(finding: Record) -> str:
    if finding["known"]:
        return EFFECTS[finding["effect"]]
    return _BY_KIND.get(finding["kind"], EFFECTS["silently-wrong"])


def label_of(finding: Record) -> str:
    return str(finding["known"] or _STANDINGS.get(finding["standing"], finding["standing"]))


def summary_of(finding: Record) -> str:
    first_line = finding["message"].partition("\n")[0][:200]
    return str(
        finding["summary"] or f"{finding['kind'].replace('-', ' ')} at {finding['signature']}: {first_line}"
    )


def _set_up(finding: Record) -> list[str]:
    """The case's description, without the steps that its timeline shows."""
    in_the_timeline = ("step ", "from step ") if finding["timeline"] else ()
    return [line for line in finding["description"] if not line.startswith(in_the_timeline)]


class Stretch(NamedTuple):
    """Changed statements that did not run, and that follow each other for one reason."""

    file: str
    first: int
    last: int
    reason: str

    def __str__(self) -> str:
        lines = str(self.first) if self.first == self.last else f"{self.first}-{self.last}"
        return f"{self.file}:{lines}: {self.reason}"


@dataclass(frozen=True)
class Story:
    report: Record
    # What the target changed, and how the cases divide.
    changes: list[str]
    folder: Path

    @property
    def title(self) -> str:
        target = self.report["target"]
        return f"LoRA conformance of SGLang {target['version'] or target['spec'] or ''}".strip()

    @property
    def is_running(self) -> bool:
        return self.report["exit_code"] is None

    @property
    def notes(self) -> list[str]:
        report, notes = self.report, list(self.changes)
        if report["error"] and report["exit_code"] != errors.INTERRUPTED:
            notes.append(f"The run was cut short: {report['error']}")
        if report["unfinished"]:
            notes.append(f"{counted(len(report['unfinished']), 'property', 'properties')} did not finish.")
        causes = dict.fromkeys(entry["error"] for entry in report["properties"] if entry["error"])
        notes += [f"Could not test: {errors.one_line(cause)}" for cause in causes]
        return notes + [
            f"{p['name']} fails: {p['assertion']}" for p in report["properties"] if p["assertion"]
        ]

    @property
    def unreached(self) -> list[Stretch]:
        records = (self.report["change"] or {}).get("unreached") or []
        groups = itertools.groupby(records, key=lambda one: (one["file"], one["reason"]))
        lines = [(file, [one["line"] for one in alike], reason) for (file, reason), alike in groups]
        return [Stretch(file, own[0], own[-1], reason) for file, own, reason in lines]

    @property
    def never_entered(self) -> dict[str, list[str]]:
        """Functions, by their file."""
        groups = itertools.groupby(self.report["never_entered"] or (), key=lambda one: one["file"])
        return {} if self.is_running else {file: [one["function"] for one in own] for file, own in groups}

    def blame(self, finding: Record) -> list[str]:
        """What ties a finding to the change."""
        every = self.report["findings"]
        others = [
            one
            for one in every
            if one["same_fault_as"] is not None and every[one["same_fault_as"]] is finding
        ]
        ran = [(one["file"], one["line"]) for one in finding["changed_statements"]]
        return text.blame(ran, finding["suspects"], [one["property"] for one in others])

    def by_effect(self, allowed: bool) -> dict[str, list[Record]]:
        """Each fault once, with its smallest case. Any finding fails `check` and `replay`."""
        can_allow = self.report["profile"] not in ("check", "replay")
        distinct = [found for found in self.report["findings"] if found["same_fault_as"] is None]
        distinct = [found for found in distinct if (found["allowed"] and can_allow) == allowed]
        ordered = sorted(distinct, key=lambda found: (label_of(found), summary_of(found)))
        groups = {
            effect: [found for found in ordered if effect_of(found) == effect] for effect in _WORST_FIRST
        }
        return {effect: findings for effect, findings in groups.items() if findings}

    def as_html(self) -> str:
        """One self-contained page, with no script."""
        helpers = {"counted": counted, "label_of": label_of, "summary_of": summary_of, "set_up": _set_up}
        return PAGES.get_template("report.html").render(story=self, server_lane=timeline.SERVER, **helpers)

    def replay(self, finding: Record) -> str:
        report = self.report
        flags = report["server"]["replay_flags"] if report["server"] else ()
        return text.replay_command(
            self.folder / finding["case"], report["target"]["spec"], report["device"], flags
        )

    @property
    def properties(self) -> list[tuple[str, str, int]]:
        """The name, the verdict and the cases of each."""
        rows = {p["name"]: (p["verdict"], p["cases"]) for p in self.report["properties"]}
        rows |= {name: ("not finished", rows.get(name, ("", 0))[1]) for name in self.report["unfinished"]}
        return [(name, *rows[name]) for name in sorted(rows)]
