"""Checks token mappings and aligned blocks."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...reference import routing
from ...strategies.cases.observations import Observation, Spot
from ...strategies.cases.types import AlignmentCase, MappingCase
from ..verdicts import Discrepancy
from .values import picture


def _entries(
    seen: Observation, step: int, name: str, allowed: list[set[int]], local: int, rest: str = "foreign"
) -> Iterator[Discrepancy]:
    got = seen.tensors.get(Spot(0, step, None, "mapping", name))
    if got is None:
        return
    if got.shape != (len(allowed),):
        yield Discrepancy(
            "wrong-shape",
            f"mapping {name}",
            f"step {step}: {name} has {got.size} entries, not {len(allowed)}",
        )
        return
    wrong = np.array(
        [value not in options for value, options in zip(got.tolist(), allowed, strict=True)], dtype=bool
    )
    for signature, start, end in ((name, 0, local), (rest, local, len(allowed))):
        if wrong[start:end].any():
            position = start + int(np.argmax(wrong[start:end]))
            what = {
                "tokens": "token",
                "foreign": "foreign token",
                "without segments": "foreign token",
                "tail": "position past the tokens,",
                "enabled": "slot",
            }
            values = f"expected {max(allowed[position])}, got {got[position]}"
            message = f"step {step}, {what[signature]} {position}: {values}"
            yield Discrepancy("wrong-value", f"mapping {signature}", message, picture=picture(wrong[None]))


def compare_mapping(case: MappingCase, seen: Observation) -> Iterator[Discrepancy]:
    for index, step in enumerate(case.steps):
        tail = [{routing.NO_ADAPTER}] * (case.buffer - step.tokens)
        # With no segment SGLang takes a path of its own, which a known fault of the others must not excuse.
        rest, local = "foreign" if step.segments else "without segments", step.tokens - step.foreign
        yield from _entries(seen, index, "tokens", routing.allowed_slots(case, step), local, rest)
        yield from _entries(seen, index, "enabled", routing.allowed_flags(case, step), len(case.slot_ranks))
        yield from _entries(seen, index, "tail", tail, len(tail))


def compare_alignment(case: AlignmentCase, seen: Observation) -> Iterator[Discrepancy]:
    """A block is (slot, expert, its routes). Order is free, and so is the place of a route to no expert."""
    blocks = seen.tensors[Spot(0, 0, None, "alignment", "blocks")]
    count = sum(segment.tokens for segment in case.segments) * case.top_k
    got: dict[tuple[int, int], list[int]] = defaultdict(list)
    for slot, expert, *routes in blocks.tolist():
        if 0 <= expert < case.experts:
            got[slot, expert] += [route for route in routes if route != count]
    wanted = routing.routes_by_expert(case)
    for slot, expert in sorted(wanted.keys() | got.keys()):
        if sorted(got[slot, expert]) != wanted.get((slot, expert), []):
            message = f"slot {slot}, expert {expert}: expected routes {wanted.get((slot, expert), [])[:8]}"
            yield Discrepancy(
                "wrong-value", f"{case.path} aligner", f"{message}, got {sorted(got[slot, expert])[:8]}"
            )
            return
