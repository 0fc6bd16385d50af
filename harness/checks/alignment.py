"""An aligner puts every route in a block of its own slot and expert."""

from collections import defaultdict

from ...cases.observations import Locus, Observation, Spot
from ...cases.types import AlignmentCase
from ...reference import routing
from ..failures import Outcome

_MOST_SHOWN = 8


def _routes_in_blocks(case: AlignmentCase, seen: Observation) -> dict[tuple[int, int], list[int]]:
    """A block is (slot, expert, its routes). Order is free, and so is the place of a route to no expert."""
    padding = case.tokens * case.top_k
    grouped: dict[tuple[int, int], list[int]] = defaultdict(list)
    for slot, expert, *routes in seen.tensors[Spot(0, 0, None, "alignment", "blocks")].tolist():
        if 0 <= expert < case.experts:
            grouped[slot, expert] += [route for route in routes if route != padding]
    return {key: sorted(routes) for key, routes in grouped.items()}


def compare(case: AlignmentCase, seen: Observation, outcome: Outcome) -> None:
    if seen.stop:
        return
    outcome.effective = True
    all_got, all_wanted = _routes_in_blocks(case, seen), routing.routes_by_expert(case)
    for slot, expert in sorted(all_wanted.keys() | all_got.keys()):
        got, wanted = all_got.get((slot, expert), []), all_wanted.get((slot, expert), [])
        if got != wanted:
            routes = f"expected routes {wanted[:_MOST_SHOWN]}, got {got[:_MOST_SHOWN]}"
            locus = Locus(aspect=f"{case.path} aligner")
            outcome.fail("wrong-value", locus, f"slot {slot}, expert {expert}: {routes}")
            return
