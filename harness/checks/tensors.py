"""Compares tensors with the reference, and says in plain terms where they differ."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...cases.activations import BASE
from ...cases.observations import Locus, Observation, Spot
from ...cases.wording import whose
from ...reference.expected import Expected
from ..failures import Failure, Kind, Outcome, WrongValues

_SHOWN = 6
_PICTURE = (32, 96)


def place(spot: Spot) -> str:
    return f"rank {spot.rank}" + ("" if spot.layer is None else f", layer {spot.layer}")


def numbers(values: NDArray[Any]) -> str:
    return (
        "["
        + ", ".join(f"{value + 0:.6g}" for value in values[:_SHOWN])
        + (", ...]" if len(values) > _SHOWN else "]")
    )


def picture(wrong: NDArray[np.bool_]) -> tuple[str, ...]:
    """A large output is pooled, so that any wrong entry marks its cell."""
    cells = wrong.reshape(len(wrong), -1)
    for axis, most in enumerate(_PICTURE):
        starts = np.unique(np.linspace(0, cells.shape[axis], most, endpoint=False).astype(int))
        cells = np.logical_or.reduceat(cells, starts, axis=axis)
    return tuple("".join("x" if cell else "." for cell in row) for row in cells)


def _by_part(wrong: NDArray[np.bool_], parts: NDArray[np.str_], unit: str) -> str:
    clauses = []
    for name in dict.fromkeys(parts.tolist()):
        count, total = int(wrong[parts == name].sum()), int((parts == name).sum())
        amount = f"all {total}" if count == total else f"{count} of {total}"
        clauses.append(f'{amount} "{name}" {unit} differ' if count else f'the "{name}" {unit} agree')
    return "; ".join(clauses)


def _wrong_parts(expected: Expected, wrong: NDArray[np.bool_]) -> tuple[str, ...]:
    parts = np.array(expected.parts)
    return tuple(dict.fromkeys(parts[wrong.reshape(-1, len(parts)).any(axis=0)].tolist()))


def _hint(got: NDArray[Any], expected: Expected, wrong: NDArray[np.bool_], unit: str) -> str:
    names = " and ".join(f'"{name}"' for name in _wrong_parts(expected, wrong))
    if not np.isfinite(got[wrong]).all():
        return "not finite, as from memory that was never written"
    if not got[wrong].any():
        return f"the wrong {names} {unit} are zero"
    if (np.abs(got - expected.base) <= expected.base_bound)[wrong].all():
        return f"equals the base model in the wrong {names} {unit}"
    wanted, added = (expected.value - expected.base)[wrong], (got - expected.base)[wrong]
    ratio = float(added @ wanted / (wanted @ wanted)) if wanted.any() else 0.0
    if ratio and len(wanted) > 3 and np.abs(added - ratio * wanted).max() < np.abs(added - wanted).max() / 8:
        return f"the adapter's effect is {ratio:.3g} times what it should be"
    return ""


def _dropped_part(
    got: NDArray[Any], expected: Expected, own: NDArray[np.bool_], wrong: NDArray[np.bool_]
) -> bool:
    """Whether some part is wrong, and shows no trace of the adapter in any of its rows."""
    parts = np.array(expected.parts)
    like_base = np.abs(got - expected.base) <= expected.base_bound
    return any(
        wrong[..., parts == name].any() and like_base[own][..., parts == name].all() for name in set(parts)
    )


def _whereabouts(spot: Spot, expected: Expected, index: tuple[int, ...], adapter: int) -> str:
    if spot.what != "output":
        expert = f", local expert {index[0]}" if len(index) > 1 else ""
        return f"{place(spot)}, {spot.what} of {whose(adapter)}{expert}"
    text = f"{place(spot)}, step {spot.step}, token {index[0]} ({whose(adapter)})"
    if expected.routes is None:
        return text
    routes = expected.routes[index]
    return f"{text}, expert {routes}" if len(index) > 1 else f"{text}, experts {routes.tolist()}"


def _fitted(got: NDArray[Any], spot: Spot, expected: Expected) -> NDArray[Any]:
    got = got if spot.what == "output" else got.swapaxes(-1, -2)
    return got[..., : expected.value.shape[-1]] if expected.open_ended else got


def _missing_tail(got: NDArray[Any], expected: Expected) -> str:
    length = got.shape[-1]
    if length >= len(expected.parts) or not np.array_equal(got, expected.value[..., :length]):
        return ""
    names = " and ".join(f'"{name}"' for name in dict.fromkeys(expected.parts[length:]))
    return f"\nthe load succeeded, and the {names} rows are missing"


def _leeway(got: NDArray[Any], expected: Expected) -> NDArray[Any]:
    """Each of two runs may be off by the bound, which grows with the values if the mistake makes them larger."""
    finite = np.abs(np.nan_to_num(got, nan=0, posinf=0, neginf=0))
    growth = max(1.0, finite.max() / (np.abs(expected.value).max() or 1.0))
    # Where the right result is exact, the wrong one need not be. This is the last place of a bfloat16.
    last_place = finite * 2.0**-7
    return np.asarray(2 * growth * np.maximum(expected.bound, expected.base_bound) + last_place)


def _compare(spot: Spot, expected: Expected, seen: Observation, shows_drops: bool, outcome: Outcome) -> None:
    locus, rank, step = Locus(spot.site, "" if spot.what == "output" else spot.what), spot.rank, spot.step
    if spot not in seen.tensors:
        if expected.value.any():
            message = f"{place(spot)}: the pool has no buffer for {spot.site}"
            outcome.fail("dropped-weights", locus, message, spot.adapter, rank, step)
        return
    got = _fitted(seen.tensors[spot], spot, expected)
    if got.shape != expected.value.shape:
        message = f"{place(spot)}: {locus} has shape {list(got.shape)}, expected {list(expected.value.shape)}"
        message += _missing_tail(got, expected)
        # A slot has the pool's shape, whichever adapter it holds.
        outcome.fail("wrong-shape", locus, message, None, rank, step)
        return
    # Written so that NaN counts as different.
    differs = ~(np.abs(got - expected.value) <= expected.bound)
    unit = "columns" if spot.what == "output" else "rows"
    for adapter in np.unique(expected.adapters[differs.reshape(len(got), -1).any(axis=1)]).tolist():
        own, wrong = expected.adapters == adapter, differs.copy()
        wrong[~own] = False
        index = tuple(np.argwhere(wrong)[0][:-1].tolist())
        start = int(np.argmax(wrong[index]))
        lines = [
            f"{_whereabouts(spot, expected, index, adapter)}: {_by_part(wrong[index], np.array(expected.parts), unit)}",
            f"expected {numbers(expected.value[index][start:])}   got {numbers(got[index][start:])}",
            _hint(got, expected, wrong, unit),
        ]
        dropped = shows_drops and adapter != BASE and _dropped_part(got, expected, own, wrong)
        kind: Kind = "dropped-weights" if dropped else "wrong-value"
        message, parts = "\n".join(filter(None, lines)), _wrong_parts(expected, wrong)
        found = Failure(kind, locus, message, adapter, rank, step, picture(differs), parts=parts)
        outcome.add(found, spot, WrongValues(got, wrong, _leeway(got, expected)))


def _shows_an_effect(expected: Expected) -> bool:
    return bool((np.abs(expected.value - expected.base) > 2 * expected.bound).any())


def compare_all(
    wanted: Iterable[tuple[Spot, Expected]], seen: Observation, outcome: Outcome, shows_drops: bool = False
) -> None:
    """With `shows_drops`, a part that equals the base model's means that its weights were dropped."""
    if seen.stop and not seen.tensors:
        return
    for spot, expected in wanted:
        if spot in seen.tensors or not seen.stop:
            _compare(spot, expected, seen, shows_drops, outcome)
            outcome.effective = outcome.effective or _shows_an_effect(expected)
