"""Which slot each token maps to, and which routes each block should hold."""

from collections import defaultdict

from ..cases.activations import alignment_routes
from ..cases.types import AlignmentCase, MappingCase, MappingStep

NO_ADAPTER = -1


def allowed_slots(case: MappingCase, step: MappingStep) -> list[set[int]]:
    """The right slots for each position. A base-model token may name its own, whose rank is zero, or none."""
    allowed = []
    for segment in step.segments:
        slots = {segment.slot} if case.slot_ranks[segment.slot] else {segment.slot, NO_ADAPTER}
        allowed += [slots] * segment.tokens
    return allowed + [{NO_ADAPTER}] * step.foreign


def allowed_flags(case: MappingCase, step: MappingStep) -> list[set[int]]:
    """Whether each slot is enabled. One that only an empty segment names may be either."""
    named = {segment.slot for segment in step.segments}
    used = {segment.slot for segment in step.segments if segment.tokens}
    return [
        {0} if not rank or slot not in named else {1} if slot in used else {0, 1}
        for slot, rank in enumerate(case.slot_ranks)
    ]


def routes_by_expert(case: AlignmentCase) -> dict[tuple[int, int], list[int]]:
    """The flat route numbers of each (slot, expert). A route to no real expert belongs nowhere."""
    slots = [segment.slot for segment in case.segments for _ in range(segment.tokens)]
    grouped = defaultdict(list)
    for route, expert in enumerate(alignment_routes(case).ravel().tolist()):
        if 0 <= expert < case.experts:
            grouped[slots[route // case.top_k], expert].append(route)
    return dict(grouped)
