"""Reproductions of faults that no engine reaches. Each calls the one function."""

import itertools

from ...cases.activations import alignment_routes
from ...cases.types import AlignmentCase, MappingCase, MappingStep
from ...reference import routing
from . import source, template


def _call(case: MappingCase, step: MappingStep) -> dict[str, object]:
    lengths = [segment.tokens for segment in step.segments]
    return {
        "starts": [0, *itertools.accumulate(lengths)],
        "slots": [segment.slot for segment in step.segments],
        "longest": step.longest,
        "allowed": [sorted(slots) for slots in routing.allowed_slots(case, step)],
    }


def text(case: MappingCase | AlignmentCase, heading: list[str]) -> str:
    if isinstance(case, MappingCase):
        calls = [_call(case, step) for step in case.steps]
        constants = source.constants(RANKS=case.slot_ranks, BUFFER=case.buffer, CALLS=calls)
        # SGLang picks the path by where the tensors are.
        device = source.constants(DEVICE="cpu") if case.path == "fallback" else {}
        return template.filled("mapping", heading, constants | device)
    constants = source.constants(
        EXPERTS=case.experts,
        SLOTS=case.slots,
        BLOCK=case.block,
        REQUESTS=[(segment.slot, segment.tokens) for segment in case.segments],
        ROUTES=alignment_routes(case).tolist(),
    )
    return template.filled("alignment", heading, constants | {"ALIGN": [f"ALIGN = align_{case.path}"]})
