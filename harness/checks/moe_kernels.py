"""Each MoE hook adds every token's update to the base layer's output, and nothing else."""

from ...cases.observations import Observation
from ...cases.types import ServingCase
from ...models.family import Rules
from ...reference import expected
from ..failures import Outcome
from .base import ServingCheck, has_moe_hooks, something_runs
from .shared import tensors


class MoeKernels(ServingCheck):
    name = "moe-kernels"
    feeds_sites = True
    calls_hooks = True

    def own_rules(self, case: ServingCase) -> Rules:
        yield from has_moe_hooks(case)
        yield from something_runs(case)

    def compare(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        tensors.compare_all(expected.hook_outputs(case), seen, outcome)


CHECK = MoeKernels()
