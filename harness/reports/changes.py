"""What a run's results come to: what the target changed against its base, and how the cases divide."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ..known import EFFECTS, KnownFindings
from ..search.results import Finding, Fix, PropertyResult

_COUNTED = ("passed", "inherited", "known", "failed", "refused", "absent", "errors")


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def faults(results: Sequence[PropertyResult]) -> list[list[Finding]]:
    """The findings of each fault, however many properties met it. The one to work on comes first."""
    groups: list[list[Finding]] = []
    findings = (finding for result in results for finding in result.findings)
    # A finding with many suspects must not join two faults that others tell apart.
    for finding in sorted(findings, key=lambda finding: len(finding.suspects)):
        if group := next((group for group in groups if finding.shares_a_fault_with(group[0])), None):
            group.append(finding)
        else:
            groups.append([finding])
    return [
        sorted(group, key=lambda f: (not f.confirmed, f.standing == "changed", f.weight)) for group in groups
    ]


def distinct_findings(results: Sequence[PropertyResult]) -> list[Finding]:
    return [first for first, *_ in faults(results)]


def lost(results: Sequence[PropertyResult]) -> dict[str, int]:
    """Why cases that the base runs could not be tested, with how many each."""
    return dict(sum((Counter(result.lost) for result in results), Counter()))


def fixes(results: Sequence[PropertyResult]) -> list[Fix]:
    findings = [finding for result in results for finding in result.findings]
    still_failing = {finding.known for finding in findings}
    # A target that refuses sound cases too has not mended anything by refusing.
    refuses_too_much = any(finding.failure.kind == "refusal" for finding in findings)
    found = {fix.id: fix for result in results for fix in result.fixes}
    return [
        Fix(name, fix.in_part or name in still_failing, fix.by_refusal)
        for name, fix in sorted(found.items())
        if not (fix.by_refusal and refuses_too_much)
    ]


def totals(results: Sequence[PropertyResult]) -> dict[str, int]:
    return {name: sum(result.counts.get(name, 0) for result in results) for name in _COUNTED}


def by_effect(results: Sequence[PropertyResult], known: KnownFindings) -> dict[str, list[str]]:
    """The ids of the known findings that were met, the worst effect first."""
    met = {name for result in results for name in result.known_faults}
    groups = {
        words: sorted(entry.id for entry in known.entries if entry.id in met and entry.effect == effect)
        for effect, words in EFFECTS.items()
    }
    return {words: ids for words, ids in groups.items() if ids}


def allowed_line(results: Sequence[PropertyResult], known: KnownFindings) -> str:
    """What a green run has let pass."""
    groups = by_effect(results, known)
    count, silent = sum(map(len, groups.values())), len(groups.get(EFFECTS["silently-wrong"], ()))
    line = f"It allowed {counted(count, 'known fault')}" + (f", {silent} of them silent" if count else "")
    if unnamed := [finding for finding in distinct_findings(results) if not finding.known]:
        silent = sum(not finding.failure.is_stop for finding in unnamed)
        line += f", and {counted(len(unnamed), 'inherited fault')} not on record, {silent} of them silent"
    return f"{line}."


def headline(results: Sequence[PropertyResult], base: str) -> str:
    standings = Counter(finding.standing for finding in distinct_findings(results))
    counts = [
        counted(standings["regression"] + standings["new"], "regression"),
        counted(len(lost(results)), "lost feature"),
        counted(standings["changed"], "changed fault"),
        counted(len(fixes(results)), "fix", "fixes"),
    ]
    return f"Against {base}: {', '.join(counts)}."


def untested_routes(results: Sequence[PropertyResult]) -> list[str]:
    """The HTTP server's routes that take a model or an adapter, and that no case could ask for one."""
    tested = {path for result in results for path in result.tested_routes}
    return sorted({path for result in results for path in result.routes} - tested)


def notes(results: Sequence[PropertyResult]) -> Iterator[str]:
    if paths := untested_routes(results):
        yield f"routes that were not tested: {', '.join(paths)}"
    for reason, count in lost(results).items():
        yield f"lost: {counted(count, 'case')} that used to run could not be tested: {reason}"
    for fix in fixes(results):
        how = "is now refused" if fix.by_refusal else "no longer fails here"
        yield (
            f"fixed in part: {fix.id} still fails in some cases" if fix.in_part else f"fixed: {fix.id} {how}"
        )


def cases_line(results: Sequence[PropertyResult]) -> str:
    shown = [f"{count} {name}" for name, count in totals(results).items() if count or name == "passed"]
    return f"{counted(sum(result.cases for result in results), 'case')}: {', '.join(shown)}."
