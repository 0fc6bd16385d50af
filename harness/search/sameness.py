"""Whether the base fails a case in the same way as the target. Function names play no part."""

import numpy as np

from ..failures import Failure, Outcome, WrongValues


def _same_values(ours: WrongValues, theirs: WrongValues | None) -> bool:
    """Wherever the target is wrong. It may be right in more places than the base."""
    if theirs is None or theirs.got.shape != ours.got.shape:
        return False
    got, other = ours.got[ours.wrong].astype(np.float64), theirs.got[ours.wrong].astype(np.float64)
    return bool(np.isclose(got, other, rtol=0, atol=ours.leeway[ours.wrong], equal_nan=True).all())


def _stop_of(outcome: Outcome) -> Failure | None:
    return next((found for found in outcome.failures if found.is_stop), None)


def _stops_alike(target: Outcome, base: Outcome) -> bool:
    ours, theirs = _stop_of(target), _stop_of(base)
    return bool(ours and theirs and (ours.kind, ours.step) == (theirs.kind, theirs.step))


def is_inherited(found: Failure, target: Outcome, base: Outcome) -> bool:
    if found.is_stop:
        return _stops_alike(target, base)
    stop = _stop_of(base)
    if stop and stop.step == found.step and _stops_alike(target, base):
        # How far the other ranks got in the step that killed one is a matter of timing.
        return True
    if found.kind == "race":
        # The rest of its locus is names.
        return any(
            (other.kind, other.locus.aspect) == ("race", found.locus.aspect) for other in base.failures
        )
    subject = (found.locus, found.adapter)
    if subject in target.wrong_values:
        theirs = base.wrong_values.get(subject, {})
        return all(
            _same_values(ours, theirs.get(where)) for where, ours in target.wrong_values[subject].items()
        )
    # A shape or a list of routes is in the message. A message about the pool's state also holds slot
    # numbers, which are free, and one about an import holds its line.
    return any(
        (other.kind, other.locus, other.adapter, other.step) == (found.kind, *subject, found.step)
        and (found.kind in ("wrong-state", "broken-import") or other.message == found.message)
        for other in base.failures
    )


def fail_alike(target: Outcome, base: Outcome) -> bool:
    """Stricter than being inherited: both have the same failures, at the same places."""
    ours, theirs = ({(found.key, found.adapter) for found in side.failures} for side in (target, base))
    return bool(ours) and ours == theirs and all(is_inherited(one, target, base) for one in target.failures)
