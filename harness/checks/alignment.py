"""An aligner puts every route in a block of its own slot and expert."""

from collections import defaultdict
from collections.abc import Iterator
from typing import get_args

from ...cases import wording
from ...cases.checks import Size
from ...cases.observations import Locus, Observation, Spot
from ...cases.types import Aligner, AlignmentCase
from ...models.family import Rules
from ...reference import routing
from ..failures import Failure, Outcome
from .base import Check

_MOST_SHOWN = 8


def _tokens(case: AlignmentCase) -> int:
    return sum(segment.tokens for segment in case.segments)


def _routes_in_blocks(case: AlignmentCase, seen: Observation) -> dict[tuple[int, int], list[int]]:
    """A block is (slot, expert, its routes). Order is free, and so is the place of a route to no expert."""
    padding = _tokens(case) * case.top_k
    grouped: dict[tuple[int, int], list[int]] = defaultdict(list)
    for slot, expert, *routes in seen.tensors[Spot(0, 0, None, "alignment", "blocks")].tolist():
        if 0 <= expert < case.experts:
            grouped[slot, expert] += [route for route in routes if route != padding]
    return {key: sorted(routes) for key, routes in grouped.items()}


class Alignment(Check[AlignmentCase]):
    name = AlignmentCase.check

    def rules(self, case: AlignmentCase) -> Rules:
        yield case.top_k <= case.experts <= 1 << 14, "top_k must be 1 to experts, and experts at most 16,384"
        yield case.block in (16, 32, 64, 128), "the block size is 16, 32, 64 or 128"
        yield 0 < _tokens(case) <= 1 << 14, "there must be 1 to 16,384 tokens"
        yield all(segment.slot < case.slots for segment in case.segments), "a segment's slot is not there"

    def sizes(self, case: AlignmentCase, device: str) -> Iterator[Size]:
        routes = _tokens(case) * case.top_k
        yield Size("slots", case.slots, 1 << 10)
        yield Size("segments", len(case.segments), 1 << 14)
        yield Size("tokens times experts", _tokens(case) * case.experts, 1 << 24)
        yield Size("routes", routes, 1 << 18)
        yield Size("places in all slots' blocks", case.slots * (routes + case.experts * case.block), 1 << 23)

    def facts(self, case: AlignmentCase, adapter: int | None) -> set[str]:
        flags = {"remote-routes": case.remote_routes, "routes-past-end": case.routes_past_end}
        return {f"path={case.path}", *(name for name, holds in flags.items() if holds)}

    def possible_facts(self) -> set[str]:
        return {"remote-routes", "routes-past-end", *(f"path={path}" for path in get_args(Aligner))}

    def describe(self, case: AlignmentCase) -> Iterator[str]:
        yield f"route alignment: {wording.settings(case, ('path', 'experts', 'top_k', 'block', 'segments'))}"

    def judge(self, case: AlignmentCase, seen: Observation, outcome: Outcome) -> None:
        if seen.stop:
            return
        outcome.effective = True
        all_got, all_wanted = _routes_in_blocks(case, seen), routing.routes_by_expert(case)
        for slot, expert in sorted(all_wanted.keys() | all_got.keys()):
            got, wanted = all_got.get((slot, expert), []), all_wanted.get((slot, expert), [])
            if got != wanted:
                routes = f"expected routes {wanted[:_MOST_SHOWN]}, got {got[:_MOST_SHOWN]}"
                locus = Locus(aspect=f"{case.path} aligner")
                outcome.failures.append(
                    Failure("wrong-value", locus, f"slot {slot}, expert {expert}: {routes}")
                )
                return


CHECK = Alignment()
