"""Findings and results as the terminal shows them."""

import itertools
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...cases.types import Case
from ...cases.wording import describe, listed
from ..errors import paragraph, printable
from ..failures import Drift, Failure
from ..known import EFFECTS, Entry
from ..search.results import Finding, PropertyResult
from ..targets import Target


def replay_command(path: Path | str, spec: str, device: str = "cpu", of_a_server: Sequence[str] = ()) -> str:
    text = str(path)
    flags = of_a_server or ["--sglang", spec, *(() if device == "cpu" else ("--device", device))]
    return shlex.join(["lora-conformance", "replay", f"./{text}" if text.startswith("-") else text, *flags])


def title(found: Failure) -> str:
    return f"{found.kind.replace('-', ' ').upper()}  {found.signature}"


def about(entry: Entry, target: Target) -> list[str]:
    fix = f"fixed in {entry.fixed_in}" if entry.fixed_in else "no release fixes it yet"
    label = "known as" if entry.applies_to(target.version) else "looks like"
    lines = [f"{label} {entry.id} ({fix}): {entry.summary}"]
    if entry.effect:
        lines.append(f"effect: {EFFECTS[entry.effect]}")
    if entry.cause:
        place = f"cause: {entry.cause.function} in {entry.cause.file}"
        lines.append(f"{place}. {entry.cause.reason}" if entry.cause.reason else place)
    if entry.workaround:
        lines.append(f"workaround: {entry.workaround}")
    if entry.upstream:
        lines.append(f"upstream: {entry.upstream}")
    return lines


def logged(found: Failure) -> list[str]:
    """The report has the others too."""
    return [f"SGLang warned: {line}" for line in found.warnings if "lora" in line.lower()][:3]


def finding(case: Case, found: Failure, target: Target, device: str, notes: Iterable[str] = ()) -> str:
    heading = f"{title(found)}  {target.name}  {device}"
    return paragraph([heading, *describe(case), *found.message.split("\n"), *logged(found), *notes])


def against_the_base(found: Finding) -> list[str]:
    if found.standing == "inherited":
        return [] if found.known else ["inherited: the base fails in the same way"]
    labels = {"regression": "a regression", "changed": "a changed fault"}
    return (
        [f"{labels.get(found.standing, found.standing)}; on the base: {found.on_base}"]
        if found.on_base
        else []
    )


def blame(ran: Sequence[tuple[str, int]], suspects: Sequence[str], also_in: Sequence[str]) -> list[str]:
    """`ran` has the file and the line of each changed statement, and `also_in` the properties of further findings."""
    by_file = itertools.groupby(sorted(set(ran)), key=lambda place: place[0])
    places = [f"{file}:{listed([str(line) for _, line in own], ',')}" for file, own in by_file]
    lines = [f"changed statements that it ran: {listed(places, '; ')}"] if ran else []
    if len(suspects) == 1 and (function := suspects[0].partition(":")[2]):
        lines.append(f"the change to blame is in {function}")
    if also_in:
        lines.append(f"the same fault also shows in {listed(sorted(set(also_in)))}")
    return lines


def drift(measured: Drift) -> str:
    return f"logprob drift: largest {measured.largest:.1e}, mean {measured.mean:.1e}"


def _details(result: PropertyResult) -> str:
    known = {finding.known for finding in result.findings if finding.known}
    notes = [
        f"{count} {verdict}" for verdict in ("refused", "absent") if (count := result.outcomes.get(verdict))
    ]
    if result.drift:
        notes.append(drift(result.drift))
    if result.verdict in ("absent", "refused"):
        notes = [max(result.reasons, key=lambda reason: result.reasons[reason], default="")]
    if known:
        notes.append(f"{len(known)} known")
    return "; ".join(notes)


def table(results: Iterable[PropertyResult]) -> list[str]:
    return [printable(f"{r.verdict:<8}{r.cases:>6}  {r.name}  {_details(r)}".rstrip()) for r in results]
