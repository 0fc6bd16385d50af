"""Gets distinct cases out of a Hypothesis test, in rounds."""

import hashlib
from collections.abc import Callable, Iterator

import hypothesis

from .cases.types import Case, ServingCase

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


def _is_near_copy(case: Case, last: Case | None) -> bool:
    """Hypothesis follows each example with variations of it. Drawing is cheap and running is not."""
    return (
        isinstance(case, ServingCase)
        and isinstance(last, ServingCase)
        and (case.model == last.model or case.seed == last.seed)
    )


class Drawer:
    def __init__(self, name: str, seed: int) -> None:
        self._name, self._seed = name, seed
        self._seen: set[int] = set()
        self._round: list[Case] = []
        self._opening: list[Case] = []
        self._last: Case | None = None
        self._wanted = 0
        # The seed of the current round.
        self.seed = 0

    def offer(self, case: Case) -> None:
        near_copy, self._last = _is_near_copy(case, self._last), case
        if len(self._opening) < _OPENING:
            self._opening.append(case)
        elif not near_copy and hash(case) not in self._seen:
            self._seen.add(hash(case))
            self._round.append(case)
        if len(self._round) >= self._wanted:
            raise _Enough

    def rounds(self, generate: Callable[[], object], total: int | None) -> Iterator[list[Case]]:
        """`generate` runs the test with `self.seed`, and the test calls `offer`."""
        number = 0
        while total is None or len(self._seen) < total:
            self.seed = int.from_bytes(
                hashlib.sha256(f"{self._seed}/{self._name}/{number}".encode()).digest()[:8]
            )
            self._round, self._wanted = [], min(_ROUND, total - len(self._seen)) if total else _ROUND // 8
            self._opening = []
            try:
                generate()
            except _Enough:
                yield self._round
            else:
                # The strategy has no more to give.
                yield list(dict.fromkeys(self._round + self._opening[::-1]))[: self._wanted]
                return
            number += 1
