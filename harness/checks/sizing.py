"""The pool's buffers have the shapes that the wrapped layers need."""

from ...cases.observations import Locus, Observation
from ...cases.types import ServingCase
from ...reference import expected
from ..failures import Failure, Outcome
from .base import ServingCheck
from .shared.tensors import place


class Sizing(ServingCheck):
    name = "sizing"
    pool_only = True
    allocates_only = True

    def compare(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        if seen.stop:
            return
        outcome.effective = True
        for spot, wanted in expected.buffer_shapes(case):
            got = seen.shapes.get(spot)
            if got != wanted:
                buffer = f"{place(spot)}: the {spot.what} buffer of {spot.site}"
                found = f"has shape {list(got)}" if got else "is missing"
                message = f"{buffer} {found}; the layer needs {list(wanted)}"
                outcome.failures.append(
                    Failure("wrong-shape", Locus(spot.site, spot.what), message, rank=spot.rank)
                )


CHECK = Sizing()
