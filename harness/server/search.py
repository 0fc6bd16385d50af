"""Runs properties on a server, within a time and a number of requests."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from ...cases import smaller
from ...cases.types import Case, ServerCase
from ...cases.wording import listed
from ...models.keys import module_name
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
# A finding gets this long to shrink, even if its property's time is up.
_SECONDS_OF_GRACE = 10


@contextlib.contextmanager
def connected(options: ServerOptions, known: KnownFindings, most_requests: int) -> Iterator[LawJudge]:
    shared = Path(options.shared_folder) if options.shared_folder else None
    with contextlib.closing(ServerClient(options.url, shared, most_requests)) as client:
        try:
            judge = LawJudge(RunningServer(client, options, known))
            _ = judge.noise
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
    name = names[0] if len(names) == 1 else None
    return Finding(case, found, name, standing="known" if name else "new")


def _what(case: ServerCase) -> str:
    kinds = listed(sorted(set(map(module_name, case.modules))))
    if case.kv_head is not None:
        return f"KV head {case.kv_head} of {kinds}"
    return f"experts {case.first_expert} to {case.first_expert + case.experts - 1}" if case.experts else kinds


class ServerSearch:
    def __init__(self, judge: LawJudge, end: float, on_change: Callable[[PropertyResult], None]) -> None:
        """`end` is on the monotonic clock."""
        self._judge, self._end, self._on_change = judge, end, on_change
        self._survey = judge.server.survey

    def _shrink(self, result: PropertyResult, end: float) -> None:
        (finding,) = result.findings

        def still_fails(case: Case) -> bool:
            assert isinstance(case, ServerCase)
            outcome = self._judge.evaluate(case)
            if fails := [found.key for found in outcome.failures] == [finding.failure.key]:
                small = as_finding(self._judge, case, outcome)
                result.findings = [replace(small, seconds=finding.seconds, after_cases=finding.after_cases)]
                self._on_change(result)
            return fails

        smaller.reduce(finding.case, still_fails, _REDUCTIONS, lambda _: time.monotonic() < end)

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

    def _note_gaps(
        self, result: PropertyResult, absent: dict[str, list[ServerCase]], left: int, why: str
    ) -> None:
        law, notes = result.name.partition("/")[2], self._survey.untested
        for reason, cases in absent.items():
            single = [_what(case) for case in cases if case.law == "effect"]
            which = f" ({listed(list(dict.fromkeys(single)), '; ')})" if single else ""
            notes.append(f"{law}: {counted(len(cases), 'case')}{which}, since {reason}")
        if left:
            notes.append(f"{law}: {counted(left, 'further case')}, since {why}")

    def run(self, result: PropertyResult, drawn: Iterable[Case], share: float) -> None:
        """`share` is the property's part of the time that is left. Its first case runs whatever the time."""
        started, cases = time.monotonic(), [case for case in drawn if isinstance(case, ServerCase)]
        end, absent = started + share * (self._end - started), dict[str, list[ServerCase]]()
        why = "the time was up; --minutes gives more"
        try:
            for case in cases:
                half_a_case = (time.monotonic() - started) / max(2 * result.cases, 1)
                if result.effective and time.monotonic() + half_a_case > end:
                    break
                if result.cases and time.monotonic() > end + _SECONDS_OF_GRACE:
                    break
                outcome = self._run(result, case)
                if outcome.verdict == "absent":
                    absent.setdefault(outcome.reason, []).append(case)
                if outcome.failures:
                    finding = as_finding(self._judge, case, outcome)
                    finding.seconds, finding.after_cases = round(time.monotonic() - started, 2), result.cases
                    result.findings = [finding]
                self._on_change(result)
                if result.findings:
                    self._shrink(result, max(end, time.monotonic() + _SECONDS_OF_GRACE))
                    break
        except OutOfRequests as reason:
            why = f"{reason}; --scale gives more"
        finally:
            result.seconds = round(time.monotonic() - started, 2)
        self._note_gaps(result, absent, 0 if result.findings else len(cases) - result.cases, why)
        if result.findings or result.error:
            result.verdict = "finding" if result.findings else "error"
        else:
            result.verdict = "pass" if result.effective else "absent"
