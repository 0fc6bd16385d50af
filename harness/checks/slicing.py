"""A loaded slot holds its rank's rows and columns of the adapter."""

from ...cases.observations import Observation
from ...cases.types import ServingCase
from ...models.family import Rules
from ...reference import expected
from ..failures import Outcome
from .base import ServingCheck
from .shared import tensors


class Slicing(ServingCheck):
    name = "slicing"
    pool_only = True
    weights = "distinct"

    def own_rules(self, case: ServingCase) -> Rules:
        for adapter in case.adapters:
            yield not adapter.rank_pattern, "the slicing check takes one rank for each adapter"
            yield adapter.at_startup, "the slicing check loads at start-up"

    def compare(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        tensors.compare_all(expected.slot_contents(case), seen, outcome)


CHECK = Slicing()
