"""Shares a timed run among its properties, by how near their cases come to the search's goals.

Each property has a probe, and then a turn in each round. Its corpus lies in a folder that the processes of one
machine share, so its cases are the same whichever of them takes a turn, and however long that is.
"""

import contextlib
import hashlib
import pickle
import random
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock

from ..change import Change
from .corpus import Corpus

# What each round gets of the time that is left when it begins. The first is for the cheap properties alone, and
# comes before the probes of the others, so that most faults show early.
ROUND_SHARES = (0.08, 0.5, 1.0)
# What all properties get alike, where reaching the goals is worth 1. One that comes near nothing may yet do so,
# and with no change to follow, a fault may be anywhere.
_FOR_LUCK, _WITH_NO_CHANGE = 0.05, 1.5


class Turn(NamedTuple):
    # 0 is the probe.
    round: int
    # The properties whose turns in this round are still to come, this one first, with their cases in `ci`.
    queue: Sequence[tuple[str, int]]

    @property
    def is_last(self) -> bool:
        return self.round == len(ROUND_SHARES)


def claims(change: Change, reached: Mapping[str, set[int]]) -> dict[str, float]:
    """Each kind of statement has a fixed worth, which the properties that reach such statements share."""
    if not (change.is_about_lora or any(not change.entrances.isdisjoint(own) for own in reached.values())):
        return {}
    reachers = Counter(n for own in reached.values() for n in own if change.closeness(n))
    alike = Counter(change.closeness(number) for number in reachers)
    worth = {n: change.closeness(n) / alike[change.closeness(n)] / count for n, count in reachers.items()}
    for_all = _FOR_LUCK if change.goals == change.changed else _WITH_NO_CHANGE
    return {name: for_all / len(reached) + sum(worth.get(n, 0) for n in own) for name, own in reached.items()}


class Clock:
    """The time of one of the `workers` processes that run properties."""

    def __init__(
        self, seconds: float, seconds_left: float, workers: int, favours_cheap_cases: bool = True
    ) -> None:
        self._workers, self._power = workers, 0.5 if favours_cheap_cases else 0
        # The last cases, the last findings and the report take a while.
        self.end = time.monotonic() + seconds_left - min(15, seconds / 12)
        self._round_ends: dict[int, float] = {}

    def share(self, turn: Turn, claimed: Mapping[str, float]) -> float:
        """In seconds. A property with many cases in `ci` has cheap ones."""
        weights = [claimed.get(name, 0) * min(asked, 300) ** self._power for name, asked in turn.queue]
        part = min(1, self._workers * weights[0] / sum(weights)) if weights[0] else 0
        now = time.monotonic()
        end = self._round_ends.setdefault(turn.round, now + (self.end - now) * ROUND_SHARES[turn.round - 1])
        return max(0, end - now) * part


@contextlib.contextmanager
def corpus_of(folder: Path, name: str, seed: int, waits: bool) -> Iterator[Corpus | None]:
    """None if another process has it, unless this one `waits`."""
    path = folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.corpus"
    try:
        lock = filelock.FileLock(path.with_suffix(".lock")).acquire(timeout=-1 if waits else 0)
    except filelock.Timeout:
        yield None
        return
    with lock:
        corpus = pickle.loads(path.read_bytes()) if path.exists() else Corpus(random.Random(f"{seed}/{name}"))
        try:
            yield corpus
        finally:
            path.write_bytes(pickle.dumps(corpus))
