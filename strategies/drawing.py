"""Gets distinct cases out of a Hypothesis test, in rounds."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from unittest import mock

import hypothesis
from hypothesis.internal.conjecture.engine import ConjectureRunner

from ..cases.recipes import Recipe
from ..cases.types import Case

# Hypothesis remembers every example of a run. Short runs keep memory flat.
_ROUND = 400
# Hypothesis opens a run with its simplest examples. A short profile would see nothing else.
_OPENING = 50


class _Enough(BaseException):
    """Not an Exception, which Hypothesis would take for a failure and shrink."""


def settings() -> hypothesis.settings:
    """Spelled out in full, because Hypothesis changes its defaults when CI is set."""
    return hypothesis.settings(
        max_examples=20 * _ROUND,
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        stateful_step_count=10,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


def _without_variations() -> AbstractContextManager[object]:
    """Hypothesis follows each example with near copies of it, and has no setting against that.

    Should the method get another name, the cases would only be less varied.
    """
    return mock.patch.object(ConjectureRunner, "generate_mutations_from", lambda *_: None, create=True)


def _without_local_constants() -> AbstractContextManager[object]:
    """Hypothesis also draws the numbers that it finds in loaded source files, unless they are in site-packages.

    A seed would then give other cases in a checkout than from a wheel. Older releases do no such thing.
    """
    providers = sys.modules.get("hypothesis.internal.conjecture.providers")
    if providers is None:
        return nullcontext()
    return mock.patch.object(providers, "is_local_module_file", lambda _: False, create=True)


class Drawer:
    def __init__(self, name: str, seed: int) -> None:
        self._name, self._seed = name, seed
        self._seen: set[int] = set()
        self._round: list[Case | Recipe] = []
        self._opening: list[Case | Recipe] = []
        self._wanted = 0
        # The seed of the current round.
        self.seed = 0

    def offer(self, case: Case | Recipe) -> None:
        if len(self._opening) < _OPENING:
            self._opening.append(case)
        elif hash(case) not in self._seen:
            self._seen.add(hash(case))
            self._round.append(case)
        if len(self._round) >= self._wanted:
            raise _Enough

    def rounds(self, generate: Callable[[], object], total: int | None) -> Iterator[list[Case | Recipe]]:
        """`generate` runs the test with `self.seed`, and the test calls `offer`."""
        number = 0
        while total is None or len(self._seen) < total:
            self.seed = int.from_bytes(
                hashlib.sha256(f"{self._seed}/{self._name}/{number}".encode()).digest()[:8]
            )
            self._round, self._wanted = [], min(_ROUND, total - len(self._seen)) if total else _ROUND // 8
            self._opening = []
            try:
                with _without_variations(), _without_local_constants():
                    generate()
            except _Enough:
                yield self._round
            else:
                # The strategy has no more to give.
                yield list(dict.fromkeys(self._round + self._opening[::-1]))[: self._wanted]
                return
            number += 1
