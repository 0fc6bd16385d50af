"""A wrapped layer gives what the layer gives with the adapter merged in."""

from ...cases.observations import Observation
from ...cases.types import ServingCase
from ...models.family import Rules
from ...reference import expected
from ..failures import Outcome
from .base import ServingCheck, something_runs
from .shared import tensors


class Layers(ServingCheck):
    name = "layers"
    live = True
    feeds_sites = True

    def own_rules(self, case: ServingCase) -> Rules:
        return something_runs(case)

    def compare(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        # Under DP attention, an output like the base model's is more likely a token that lost its adapter.
        tensors.compare_all(expected.layer_outputs(case), seen, outcome, shows_drops=case.layout.dp == 1)


CHECK = Layers()
