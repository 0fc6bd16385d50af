"""Runs properties in one process."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from .. import known
from ..errors import CannotTest, one_line
from ..evaluate import Evaluator
from ..known.on_target import KnownOnTarget
from ..reports.journal import Journal
from ..workers.messages import Hello
from .budget import Allowance, Budget, Draw
from .plans import Plan
from .profiles import PROFILES
from .property import Search
from .reducer import Reducer
from .results import PropertyResult
from .servers import Served, Servers
from .settings import Settings
from .verdicts import Verdicts


class Property(NamedTuple):
    draw: Draw
    # The answer holds once the property has begun to draw.
    plan: Callable[[], type[Plan]]
    needs_gpu: bool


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
        budget: Budget,
        servers: Servers,
        index: int,
        journal: Journal,
        stack: contextlib.ExitStack,
    ) -> None:
        """`index` tells apart the processes that share the servers. `stack` closes this one's workers."""
        self._settings, self._budget, self._journal, self._known = settings, budget, journal, settings.known()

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

    def _search(self, search: Search, asked: Property, allowance: Allowance) -> None:
        settings, base = self._settings, self._verdicts.base
        for case in settings.failed_last.get(search.result.name, ()) if settings.run_pinned else ():
            search.run(case)
            if search.finished:
                return
        drawn = allowance.take(asked.draw)
        first = list(itertools.islice(drawn, 1))
        roots = self.target.root, base.evaluator.target.root if base else None
        plan = asked.plan()(search, allowance, asked.draw, settings, self._known, *roots)
        plan.carry_out(itertools.chain(first, drawn))

    def run(self, result: PropertyResult, asked: Property, allowance: Allowance) -> None:
        """Fills in `result` as it goes, so that an exception loses nothing."""
        settings, verdicts = self._settings, self._verdicts
        effort = dataclasses.replace(
            PROFILES[settings.profile].effort,
            stop_at_first=settings.stop_at_first,
            excuse_known=settings.excuse_known,
        )
        result.environment = verdicts.target.evaluator.environment()
        reducer = Reducer(verdicts, self._known, effort.reductions, self._budget.end)
        search = Search(result, verdicts, effort, reducer, self._journal.record)
        try:
            self._journal.record(result)
            self._search(search, asked, allowance)
            search.conclude(asked.needs_gpu, is_a_fair_sample=allowance.part != "opening")
        finally:
            self._journal.record(result)
            for tree in filter(None, (verdicts.target, verdicts.base)):
                tree.evaluator.rest()
