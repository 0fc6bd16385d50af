"""Runs properties on a server, within a time and a number of requests."""

import contextlib
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cases import smaller
from ...cases.types import Case, ServerCase
from ...cases.wording import listed
from ...models.keys import module_name
from ...models.projections import site_of
from ..errors import CannotTest
from ..failures import Outcome
from ..known import KnownFindings
from ..reports.changes import counted
from ..search.results import COUNTED_AS, Finding, PropertyResult, counting
from .client import Declined, OutOfRequests, ServerClient
from .judging import LawJudge
from .options import ServerOptions
from .running import RunningServer

_REDUCTIONS = 40
# A property may take so many times its part of the time that is left, since most need less than theirs.
_LEEWAY = 1.5
# A finding gets this long to shrink, even if its property's time is up.
_SECONDS_OF_GRACE = 10


@contextlib.contextmanager
def connected(options: ServerOptions, known: KnownFindings, most_requests: int) -> Iterator[LawJudge]:
    shared = Path(options.shared_folder) if options.shared_folder else None
    with contextlib.closing(ServerClient(options.url, shared, most_requests)) as client:
        try:
            judge = LawJudge(RunningServer(client, options, known))
        except Declined as reason:
            raise CannotTest(f"the server at {options.url} turns a request down: {reason}") from None
        yield judge


def as_finding(judge: LawJudge, case: ServerCase, outcome: Outcome) -> Finding:
    """A known finding gives it a name, and excuses nothing: this server is wrong all the same."""
    (found,), names = outcome.failures, judge.known_as(case)
    if len(names) > 1:
        found = replace(
            found, message=f"{found.message}\nit may be one of these known findings: {listed(names)}"
        )
    if case.folder is not None:
        words = ["lora-conformance", "repair", case.folder, "OUT", "--model", judge.server.model_name]
        found = replace(found, message=f"{found.message}\nthis writes the repaired form: {shlex.join(words)}")
    name = names[0] if len(names) == 1 else None
    return Finding(case, found, name, standing="known" if name else "new")


def _what(case: ServerCase) -> str:
    kinds = listed(sorted(set(map(module_name, case.modules))))
    if case.kv_head is not None:
        return f"KV head {case.kv_head} of {kinds}"
    return f"experts {case.first_expert} to {case.first_expert + case.experts - 1}" if case.experts else kinds


def _cost(case: ServerCase) -> int:
    tokens = case.tokens + sum(request.tokens for request in (*case.before, *case.after))
    return (tokens + 16 * case.new_tokens) * (8 if case.law == "eviction" else 1)


def _in_order(drawn: Iterable[Case]) -> list[ServerCase]:
    """If the time runs out, every kind of module should have had its case. Otherwise cheap ones come first."""
    times, ranks = Counter[str](), {}
    for case in sorted((case for case in drawn if isinstance(case, ServerCase)), key=_cost):
        is_single = case.law == "effect"
        times[_what(case)] += is_single
        ranks[case] = (times[_what(case)], is_single and (case.kv_head is not None or case.experts > 0))
    return sorted(ranks, key=ranks.__getitem__)


class ServerSearch:
    def __init__(self, judge: LawJudge, end: float, on_change: Callable[[PropertyResult], None]) -> None:
        """`end` is on the monotonic clock."""
        self._judge, self._end, self._on_change = judge, end, on_change
        self._survey = judge.server.survey

    def _shrunk(self, finding: Finding, end: float) -> Finding:
        """It gets down to one site whatever the time."""
        assert isinstance(finding.case, ServerCase)
        reached = [finding.case]

        def shows_it(outcome: Outcome) -> bool:
            return [found.key for found in outcome.failures] == [finding.failure.key]

        def is_worth_trying(case: Any) -> bool:
            sites = [set(map(site_of, one.modules)) for one in (case, reached[-1])]
            return sites[0] < sites[1] or time.monotonic() < end

        def still_fails(case: Any) -> bool:
            if fails := shows_it(self._judge.evaluate(case, at_a_glance=True)):
                reached.append(case)
            return fails

        smaller.reduce(finding.case, still_fails, _REDUCTIONS, is_worth_trying)
        for case in dict.fromkeys((reached[-1], reached[len(reached) // 2])):
            if case != finding.case and shows_it(outcome := self._judge.evaluate(case)):
                small = as_finding(self._judge, case, outcome)
                return replace(small, seconds=finding.seconds, after_cases=finding.after_cases)
        return finding

    def _run(self, result: PropertyResult, case: ServerCase) -> Outcome:
        try:
            outcome = self._judge.evaluate(case)
        except CannotTest:
            result.error_case = case
            raise
        one = counting(result.name, outcome)
        one.counts = {COUNTED_AS[outcome.verdict]: 1}
        result.absorb(one)
        if outcome.verdict == "error":
            result.error, result.error_case = outcome.reason, case
        return outcome

    def _note_gaps(self, result: PropertyResult, gaps: dict[str, list[ServerCase]]) -> None:
        for reason, cases in gaps.items():
            single = dict.fromkeys(_what(case) for case in cases if case.law == "effect")
            which = f" ({listed(list(single), '; ')})" if single else ""
            law = result.name.partition("/")[2]
            self._survey.untested.append(f"{law}: {counted(len(cases), 'case')}{which}, since {reason}")

    def _is_out_of_time(self, result: PropertyResult, started: float, end: float) -> bool:
        """A property gets a little longer for its first case that could have failed."""
        if not result.cases:
            return False
        half_a_case = (time.monotonic() - started) / (2 * result.cases)
        return time.monotonic() + half_a_case > end + (0 if result.effective else _SECONDS_OF_GRACE)

    def _end_for_a_property(self, later: int) -> float:
        """Each later property must have a case, which takes a little less than measuring the noise did."""
        now = time.monotonic()
        share = min(_LEEWAY / (later + 1), 1) * (self._end - now)
        return min(now + share, self._end - 0.8 * later * self._judge.seconds_for_the_noise)

    def run(self, result: PropertyResult, drawn: Iterable[Case], later: int) -> None:
        """`later` properties are still to come. The user's own adapter takes the time that it needs."""
        started, end, cases = time.monotonic(), self._end_for_a_property(later), _in_order(drawn)
        gaps, found_in = defaultdict[str, list[ServerCase]](list), set[str | None]()
        try:
            for case in cases:
                if case.folder is None and self._is_out_of_time(result, started, end):
                    gaps["the time was up; --minutes gives more"] = cases[result.cases :]
                    break
                outcome = self._run(result, case)
                if outcome.verdict == "absent":
                    gaps[outcome.reason].append(case)
                if outcome.failures and case.folder not in found_in:
                    found_in.add(case.folder)
                    finding = as_finding(self._judge, case, outcome)
                    finding.seconds, finding.after_cases = round(time.monotonic() - started, 2), result.cases
                    result.findings = [*result.findings, finding]
                    self._on_change(result)
                    result.findings[-1] = self._shrunk(finding, time.monotonic() + _SECONDS_OF_GRACE)
                    if case.folder is None:
                        self._judge.server.has_broken_a_law = True
                        # The law is broken, and a server that is wrong may not bear more of the same.
                        break
                self._on_change(result)
        except OutOfRequests as reason:
            gaps[f"{reason}; --scale gives more"] = cases[result.cases :]
        finally:
            result.seconds = round(time.monotonic() - started, 2)
        self._note_gaps(result, {reason: own for reason, own in gaps.items() if own})
        if result.findings or result.error:
            result.verdict = "finding" if result.findings else "error"
        else:
            result.verdict = "pass" if result.effective else "absent"
