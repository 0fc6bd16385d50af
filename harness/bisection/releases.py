"""Bisects SGLang's published wheels."""

import contextlib

from packaging.version import Version

from ...cases.inputs import BadInput
from .. import targets
from .tester import Conclusion, Revision, Tester


def _revision(version: Version) -> Revision:
    return Revision(str(version), str(version), lambda: contextlib.nullcontext(targets.resolve(str(version))))


class Releases:
    def __init__(self, good: str, bad: str) -> None:
        for name in (good, bad):
            if targets.as_release(name) is None:
                raise BadInput(f"{name!r} is not a release; to bisect git revisions, give --repo")
        self._is_fix = Version(bad) < Version(good)
        self._between = targets.releases_between(*sorted((Version(good), Version(bad))))
        oldest, newest = _revision(self._between[0]), _revision(self._between[-1])
        self.bad, self.good = (oldest, newest) if self._is_fix else (newest, oldest)

    def search(self, tester: Tester) -> Conclusion:
        old_state = "bad" if self._is_fix else "good"
        low, high, skipped = 0, len(self._between) - 1, set[int]()
        while untested := set(range(low + 1, high)) - skipped:
            middle = min(sorted(untested), key=lambda index: abs(2 * index - low - high))
            state = tester(_revision(self._between[middle]), high - low).state
            if state == "skip":
                skipped.add(middle)
            elif state == old_state:
                low = middle
            else:
                high = middle
        return Conclusion(self._is_fix, [_revision(version) for version in self._between[low + 1 : high + 1]])
