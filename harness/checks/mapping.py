"""Each token maps to its adapter's slot, and a position that no segment covers to none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...cases.observations import Locus, Observation, Spot
from ...cases.types import MappingCase
from ...reference import routing
from ..failures import Failure, Outcome, WrongValues
from .tensors import picture

# What a message calls one entry, by the aspect of the failure.
_ENTRY = {
    "tokens": "token",
    "foreign": "foreign token",
    "without segments": "foreign token",
    "tail": "position past the tokens,",
    "enabled": "slot",
}


def _compare(
    got: NDArray[Any], spot: Spot, allowed: list[set[int]], stretches: dict[str, range], outcome: Outcome
) -> None:
    """`stretches` splits the tensor into aspects that fail apart."""
    step, name = spot.step, spot.what
    if got.shape != (len(allowed),):
        message = f"step {step}: {name} has {got.size} entries, not {len(allowed)}"
        outcome.fail("wrong-shape", Locus("mapping", name), message, step=step)
        return
    differs = np.array(
        [value not in options for value, options in zip(got.tolist(), allowed, strict=True)], bool
    )
    for aspect, positions in stretches.items():
        wrong = np.zeros_like(differs)
        wrong[positions.start : positions.stop] = differs[positions.start : positions.stop]
        if wrong.any():
            first = int(np.argmax(wrong))
            message = (
                f"step {step}, {_ENTRY[aspect]} {first}: expected {max(allowed[first])}, got {got[first]}"
            )
            found = Failure(
                "wrong-value", Locus("mapping", aspect), message, step=step, picture=picture(differs[None])
            )
            outcome.add(found, spot, WrongValues(got, wrong, np.zeros(len(got))))


def compare(case: MappingCase, seen: Observation, outcome: Outcome) -> None:
    outcome.effective = any(step.tokens for step in case.steps) and not seen.stop
    for index, step in enumerate(case.steps):
        # With no segment SGLang takes a path of its own, which a known fault of the others must not excuse.
        foreign, local = "foreign" if step.segments else "without segments", step.tokens - step.foreign
        tail = [{routing.NO_ADAPTER}] * (case.buffer - step.tokens)
        wanted = {
            "tokens": (
                routing.allowed_slots(case, step),
                {"tokens": range(local), foreign: range(local, step.tokens)},
            ),
            "enabled": (routing.allowed_flags(case, step), {"enabled": range(len(case.slot_ranks))}),
            "tail": (tail, {"tail": range(len(tail))}),
        }
        for name, (allowed, stretches) in wanted.items():
            if (spot := Spot(0, index, None, "mapping", name)) in seen.tensors:
                _compare(seen.tensors[spot], spot, allowed, stretches, outcome)
