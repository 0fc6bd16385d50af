"""Runs properties in one process."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import known
from ..errors import CannotTest, one_line
from ..evaluate import Evaluator
from ..known.on_target import KnownOnTarget
from ..reports.journal import Journal
from ..workers.messages import Hello
from . import turns
from .blame import Blamer
from .budget import Allowance, Draw
from .corpus import Corpus
from .plans import Plan
from .profiles import PROFILES
from .property import FEWEST_TO_JUDGE, Search
from .reducer import Reducer
from .results import Finding, PropertyResult, property_of
from .servers import Served, Servers
from .settings import Settings
from .turns import Clock, Turn
from .verdicts import Verdicts


class Property(NamedTuple):
    name: str
    draw: Draw
    # The answer holds once the property has begun to draw.
    plan: Callable[[], type[Plan]]
    needs_gpu: bool
    # The known findings that -k selects, if it does not select all.
    only: frozenset[str] | None = None


def _obstacle(evaluator: Evaluator | None) -> str | None:
    try:
        if evaluator:
            evaluator.environment()
    except CannotTest as error:
        return one_line(error)
    return None


class PropertyRunner:
    def __init__(
        self,
        settings: Settings,
        clock: Clock | None,
        servers: Servers,
        index: int,
        journal: Journal,
        stack: contextlib.ExitStack,
    ) -> None:
        """`index` tells apart the processes that share the servers. `stack` closes this one's workers."""
        self._settings, self._clock, self._journal, self._known = settings, clock, journal, settings.known()
        self.change, self._home = servers.change, servers.target.home
        self._has_told_of_the_import = False
        self._claimed_for: object = None
        self._claimed: dict[str, float] = {}

        def evaluator_of(served: Served) -> Evaluator:
            hello = Hello(collectives=settings.collectives)
            made = Evaluator(served.target, settings.device, served.home, index, hello)
            return stack.enter_context(contextlib.closing(made))

        target = evaluator_of(servers.target)
        base, floor = (evaluator_of(served) if served else None for served in (servers.base, servers.floor))
        # Why the base cannot be used after all.
        self.target, self.base_obstacle = target.target, _obstacle(base)
        naming = self._known if settings.excuse_known else known.NONE
        on_target = KnownOnTarget(naming, target)
        on_target.before_run = functools.partial(journal.running, index)
        self._verdicts = Verdicts(
            on_target,
            KnownOnTarget(naming, base) if base and not self.base_obstacle else None,
            KnownOnTarget(self._known, floor) if floor and not _obstacle(floor) else None,
        )

    def _new_search(self, result: PropertyResult) -> Search:
        settings, verdicts = self._settings, self._verdicts
        effort = dataclasses.replace(
            PROFILES[settings.profile].effort,
            stop_at_first=settings.stop_at_first,
            excuse_known=settings.excuse_known,
        )
        evaluator, blamer = verdicts.target.evaluator, None
        result.environment = evaluator.environment()
        if not self._has_told_of_the_import:
            result.tested, self._has_told_of_the_import = set(evaluator.reached_on_import()), True
        if verdicts.base:
            blamer = Blamer(self.change, evaluator, verdicts.base.evaluator.target.root, self._findings)
        reducer = Reducer(
            verdicts, self._known, effort.reductions, self._clock.end if self._clock else None, blamer
        )
        return Search(result, verdicts, effort, reducer, self._journal.record)

    def _findings(self) -> Iterator[Finding]:
        return (finding for result in self._journal.results().values() for finding in result.findings)

    def _plan(
        self, search: Search, asked: Property, allowance: Allowance, corpus: Corpus | None
    ) -> tuple[Plan, Iterator[Any]]:
        drawn = allowance.take(asked.draw)
        first = list(itertools.islice(drawn, 1))
        given = (self._settings, self._known, self.target.root, self.change, corpus, asked.only)
        return asked.plan()(search, allowance, asked.draw, *given), itertools.chain(first, drawn)

    def _carry_out(
        self, search: Search, asked: Property, allowance: Allowance, corpus: Corpus | None = None
    ) -> None:
        is_first = self._settings.run_pinned and allowance.part != "rest"
        for case in self._settings.failed_last.get(asked.name, ()) if is_first else ():
            search.run(case)
            if search.finished:
                return
        plan, drawn = self._plan(search, asked, allowance, corpus)
        plan.carry_out(drawn)

    @contextlib.contextmanager
    def _searching(self, result: PropertyResult) -> Iterator[Search]:
        """Fills in `result` as it goes, so that an exception loses nothing."""
        search = self._new_search(result)
        try:
            self._journal.record(result)
            yield search
        finally:
            self._journal.record(result)
            for tree in filter(None, (self._verdicts.target, self._verdicts.base)):
                tree.evaluator.rest()

    def run(self, result: PropertyResult, asked: Property, allowance: Allowance) -> None:
        with self._searching(result) as search:
            self._carry_out(search, asked, allowance)
            search.conclude(
                asked.needs_gpu, is_a_fair_sample=allowance.part != "opening" and asked.only is None
            )

    def _claims(self, turn: Turn) -> dict[str, float]:
        """They stand for a whole round, unless a further probe comes in."""
        results = [result for result in self._journal.results().values() if result.cases]
        names = {property_of(result.name) for result in results}
        if self._claimed_for != (turn.round, names):
            reached = {name: set[int]() for name in names}
            for result in results:
                reached[property_of(result.name)] |= result.reached
            self._claimed_for, self._claimed = (turn.round, names), turns.claims(self.change, reached)
        return self._claimed

    def _spend(self, search: Search, asked: Property, probe: Allowance, turn: Turn, corpus: Corpus) -> None:
        clock, found = self._clock, self._home / "found"
        assert clock

        def goes_on() -> bool:
            half_a_case = corpus.seconds_a_case / 2
            is_in_time = time.monotonic() + half_a_case < clock.end
            return corpus.seconds_left > half_a_case and is_in_time and not found.exists()

        if not (corpus.is_probed or found.exists()):
            corpus.is_probed = True
            self._carry_out(search, asked, dataclasses.replace(probe), corpus)
            # No later turn can tell, since any of them may be given no time.
            if not search.result.cases and asked.only is None:
                search.result.error = "no case was run"
            corpus.seconds_a_case = search.seconds / max(search.result.cases, 1)
            self._journal.record(search.result)
        corpus.seconds_left += clock.share(turn, self._claims(turn)) if turn.round else 0
        if goes_on() and not (search.finished or corpus.is_done):
            self._plan(search, asked, dataclasses.replace(probe), corpus)[0].take_turn(corpus, goes_on)
        corpus.is_done |= search.finished
        if self._settings.stop_at_first and not all(finding.is_allowed for finding in search.result.findings):
            found.touch()

    def take_turn(self, result: PropertyResult, asked: Property, probe: Allowance, turn: Turn) -> None:
        """Of a timed run. A property that has had no probe on this machine begins with it."""
        with (
            turns.corpus_of(self._home, asked.name, self._settings.seed, waits=turn.is_last) as corpus,
            self._searching(result) as search,
        ):
            if corpus:
                search.earlier = corpus.findings
                self._spend(search, asked, probe, turn, corpus)
                corpus.findings = corpus.findings + result.findings
            is_fair = (
                turn.round > 0 and result.cases >= FEWEST_TO_JUDGE and not self._settings.is_for_a_change
            )
            search.conclude(asked.needs_gpu, is_fair)
