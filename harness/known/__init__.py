"""Known findings: faults that are on record, and so do not fail a run."""

import difflib
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from packaging.version import Version

from ...cases import files, launch_controls, launches
from ...cases.controls import has_a_control, without
from ...cases.facts import all_facts, holds, is_fact
from ...cases.inputs import BadInput, read_toml
from ...cases.types import ArchitectureCase, Case, Frozen, ServingCase
from ..failures import LOGPROBS, Failure, Kind
from ..targets import as_release

FORMAT = 1
SPOILS_VALUES = {"wrong-value", "dropped-weights"}
BUILT_IN = Path(__file__).parents[2] / "fixtures" / "known-findings.toml"


Effect = Literal["silently-wrong", "kills-server", "fails-request", "documented", "unreachable"]
# The worst first.
EFFECTS: dict[Effect | None, str] = {
    "silently-wrong": "silently wrong",
    "kills-server": "kills the server",
    "fails-request": "fails the request",
    "documented": "documented",
    "unreachable": "not reachable through the server",
    None: "effect not on record",
}


class Symptom(Frozen, frozen=True):
    kinds: tuple[Kind, ...]
    # A regular expression for the whole signature.
    signature: str
    # Further conditions, for this symptom alone.
    when: tuple[str, ...] = ()

    def fits(self, found: Failure) -> bool:
        return found.kind in self.kinds and bool(re.fullmatch(self.signature, found.signature))


class Cause(Frozen, frozen=True):
    # Relative to the `sglang` package.
    file: str
    function: str
    # What it does wrong.
    reason: str | None = None


class Modules(Frozen, frozen=True):
    """Regular expressions for whole names: an architecture's class, and the last part of a module's path."""

    architectures: str
    names: str


class Entry(Frozen, frozen=True):
    id: str
    summary: str
    # Facts that must all hold of the case. "!" negates one.
    when: tuple[str, ...]
    symptoms: tuple[Symptom, ...]
    # Case files that show the fault, relative to the known-findings file.
    pinned: tuple[str, ...]
    first_seen: str | None = None
    fixed_in: str | None = None
    upstream: str | None = None
    workaround: str | None = None
    # On a GPU the fault is a race, so a case may show it one time and not the next.
    race: bool = False
    # The one of `when` whose absence takes the fault away. `cases/controls.py` has the edit for each.
    control: str | None = None
    cause: Cause | None = None
    effect: Effect | None = None
    # Whether the fault shows through the whole engine, in words.
    engine: str | None = None
    # The fault is in how these models' modules are wired. Its control is then to leave those modules out.
    modules: tuple[Modules, ...] = ()
    # Whatever its effect, it may kill a server or spoil others' adapters where all facts of one of these hold.
    harms_a_server: tuple[tuple[str, ...], ...] = ()

    @property
    def has_a_control(self) -> bool:
        return bool(self.control or self.modules)

    def miswired(self, case: Case) -> str | None:
        """The entry's names of modules, if the case has any of them."""
        if not isinstance(case, ArchitectureCase):
            return None
        own = (row for row in self.modules if re.fullmatch(row.architectures, launches.architecture(case)))
        names = "|".join(row.names for row in own)
        return names if names and launch_controls.has_modules(case, names) else None

    def without_its_cause(self, case: Case) -> Case | None:
        """None if the entry has no control, or none that suits the case."""
        if self.control:
            return without(case, self.control)
        if isinstance(case, ArchitectureCase) and (names := self.miswired(case)):
            return launch_controls.without_modules(case, names)
        return None

    def applies_to(self, version: Version | None) -> bool:
        """A target with no version is newer than every release."""
        return self.fixed_in is None or (version is not None and version < Version(self.fixed_in))

    def has_appeared_by(self, version: Version | None) -> bool:
        return version is None or not self.first_seen or version >= Version(self.first_seen)

    def _symptoms_in(self, case: Case, adapter: int | None) -> list[Symptom]:
        """The symptoms whose conditions hold."""
        if self.modules and not self.miswired(case):
            return []
        if not all(holds(condition, case, adapter) for condition in self.when):
            return []
        return [s for s in self.symptoms if all(holds(condition, case, adapter) for condition in s.when)]

    def has_its_cause(self, case: Case) -> bool:
        """Whether the entry's condition holds, of one and the same adapter as far as it is about adapters."""
        if not all(holds(fact, case) for fact in self.when if not fact.startswith("!")):
            return False
        adapters = range(len(case.adapters)) if isinstance(case, ServingCase | ArchitectureCase) else [None]
        return any(self._symptoms_in(case, adapter) for adapter in adapters)

    def covers(self, case: Case, found: Failure) -> bool:
        """On paper: the condition holds, and the failure has a symptom's kind and signature."""
        return any(s.fits(found) for s in self._symptoms_in(case, found.adapter))

    def resembles(self, case: Case, found: Failure) -> bool:
        """Like `covers`. But where a control can decide, it does not matter in which function a case stopped."""
        if self.has_a_control and found.is_stop:
            return any(found.kind in s.kinds for s in self._symptoms_in(case, found.adapter))
        if self.has_a_control and found.locus == LOGPROBS and found.kind in SPOILS_VALUES:
            # A wrong value anywhere in a model ends up in its logprobs.
            return any(SPOILS_VALUES & set(s.kinds) for s in self._symptoms_in(case, found.adapter))
        return self.covers(case, found)


class _File(Frozen, frozen=True):
    format: int
    finding: tuple[Entry, ...] = ()


@dataclass(frozen=True, eq=False)
class KnownFindings:
    entries: tuple[Entry, ...]
    # By entry id.
    pinned: dict[str, list[Case]]

    def entry(self, name: str | None) -> Entry | None:
        return next((entry for entry in self.entries if entry.id == name), None)

    def is_pinned(self, case: Case, name: str) -> bool:
        return case in self.pinned[name]

    def explaining(self, case: Case, found: Failure, version: Version | None) -> list[Entry]:
        return [entry for entry in self.entries if entry.applies_to(version) and entry.covers(case, found)]

    def first_id(self, case: Case, found: Failure, version: Version | None) -> str | None:
        return next((entry.id for entry in self.explaining(case, found, version)), None)


NONE = KnownFindings((), {})


def _problem(entry: Entry) -> str | None:
    conditions = [*entry.when, *(fact for symptom in entry.symptoms for fact in symptom.when)]
    for fact in (*conditions, *itertools.chain(*entry.harms_a_server)):
        if not is_fact(name := fact.removeprefix("!")):
            nearest = difflib.get_close_matches(name, all_facts(), n=1)
            return f"{fact!r} is not a fact about a case" + (f"; {nearest[0]!r} is" if nearest else "")
    if not (entry.symptoms and entry.pinned):
        return "it needs a symptom and a pinned case"
    if entry.control is not None and entry.control not in entry.when:
        return f"its control {entry.control!r} must be one of the facts in its `when`"
    if entry.control is not None and not has_a_control(entry.control):
        usable = [fact for fact in entry.when if has_a_control(fact)]
        return f"the suite cannot take {entry.control!r} out of a case" + (
            f"; it can {usable[0]!r}" if usable else ""
        )
    if entry.first_seen and as_release(entry.first_seen) is None:
        return f"first_seen = {entry.first_seen!r} is not a release"
    if entry.fixed_in is not None and as_release(entry.fixed_in) is None:
        return f"fixed_in = {entry.fixed_in!r} is not a release; leave it out while the fault is open"
    patterns = [("signature", symptom.signature) for symptom in entry.symptoms]
    patterns += [("name", pattern) for row in entry.modules for pattern in (row.architectures, row.names)]
    for what, pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            return f"the {what} {pattern!r} is not a regular expression: {error}"
    return None


def load(path: Path = BUILT_IN) -> KnownFindings:
    document = read_toml(path, "known-findings file")
    if document.get("format") != FORMAT:
        raise BadInput(f"the known-findings file {path} must say `format = {FORMAT}`")
    try:
        entries = msgspec.convert(document, _File).finding
    except msgspec.ValidationError as error:
        raise BadInput(f"the known-findings file {path} is damaged: {error}") from None
    pinned: dict[str, list[Case]] = {}
    for entry in entries:
        if reason := "its id is used twice" if entry.id in pinned else _problem(entry):
            raise BadInput(f"{path}: finding {entry.id!r}: {reason}")
        pinned[entry.id] = [files.load(path.parent / name) for name in entry.pinned]
    return KnownFindings(entries, pinned)
