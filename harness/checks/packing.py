"""Experts with packed base weights get the same graph buffers as plain ones."""

from ...cases.observations import Locus, Observation
from ...cases.types import ServingCase
from ...models.family import Rules
from ..failures import Failure, Outcome
from .base import ServingCheck, has_moe_hooks


class Packing(ServingCheck):
    name = "packing"
    packs_weights = True

    def own_rules(self, case: ServingCase) -> Rules:
        model = case.model
        yield from has_moe_hooks(case)
        yield (
            case.server.graph_batch and not case.batches,
            "the packing check needs a graph, and runs no batch",
        )
        yield model.hidden % 128 == 0 and model.expert_inner % 128 == 0, "packed widths are multiples of 128"

    def compare(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        if seen.stop:
            return
        outcome.effective = True
        plain, packed = seen.buffers["none"], seen.buffers[case.model.packing]
        for name in sorted(plain.keys() | packed.keys()):
            if plain.get(name) != packed.get(name):
                message = (
                    f"{name} is {packed.get(name)} over packed weights, and {plain.get(name)} over plain ones"
                )
                outcome.failures.append(Failure("wrong-shape", Locus(aspect="graph buffers"), message))


CHECK = Packing()
