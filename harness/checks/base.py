"""What every kind of check does on this side of the worker, and what those of serving cases share."""

from abc import abstractmethod
from collections.abc import Iterator

from ...cases import facts, limits, validity, wording
from ...cases.checks import C, CheckKind, Size
from ...cases.history import History
from ...cases.observations import Locus, Observation
from ...cases.sites import targeted_sites
from ...cases.types import Load, ServingCase
from ...models.family import Rules
from ..failures import Failure, Outcome
from .shared import books, tensors


class Check(CheckKind[C]):
    @abstractmethod
    def judge(self, case: C, seen: Observation, outcome: Outcome) -> None:
        """Adds the failures in what was seen, even before a stop, and says whether the case could have failed."""

    def without_lora(self, case: C) -> C | None:
        """A case that must pass before this one's failure says anything about LoRA."""
        return None

    def yardstick(self, case: C) -> C | None:
        """A case without LoRA that says what share of the worst-case bound real rounding takes."""
        return None


class ServingCheck(Check[ServingCase]):
    """Whatever else it looks at, the manager's books must be right, and inputs must stay as they were."""

    def own_rules(self, case: ServingCase) -> Rules:
        yield from ()

    @abstractmethod
    def compare(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        """Like `judge`, for what is particular to this check."""

    def rules(self, case: ServingCase) -> Rules:
        yield type(case) is ServingCase, f"the {self.name} check takes a case of the type serving"
        yield from validity.serving_rules(case)
        yield from History(case.server.slots, case.adapters).rules(case)
        yield from self.own_rules(case)

    def sizes(self, case: ServingCase, device: str) -> Iterator[Size]:
        return limits.serving_sizes(case, device)

    def facts(self, case: ServingCase, adapter: int | None) -> set[str]:
        return facts.serving_facts(case, adapter)

    def possible_facts(self) -> set[str]:
        return facts.possible_serving_facts()

    def describe(self, case: ServingCase) -> Iterator[str]:
        return wording.describe_serving(case)

    def judge(self, case: ServingCase, seen: Observation, outcome: Outcome) -> None:
        outcome.failures += [*books.compare(case, seen), *books.compare_strays(case, seen)]
        # A flawed load that was turned down has had its effect.
        outcome.effective = any(state.refusal for state in seen.states.values())
        for spot in seen.overwritten:
            message = f"{tensors.place(spot)}: {spot.site} wrote to its input"
            outcome.failures.append(
                Failure("wrong-state", Locus(spot.site, "input"), message, rank=spot.rank, step=spot.step)
            )
        self.compare(case, seen, outcome)


def something_runs(case: ServingCase) -> Rules:
    yield case.batches or any(isinstance(step, Load) and step.flaw for step in case.steps), "nothing is run"


def has_moe_hooks(case: ServingCase) -> Rules:
    on_experts = any(site.experts for site in targeted_sites(case))
    yield case.layout.tp == 1 and on_experts, f"{case.check} needs experts, at tp 1"
    yield case.server.backend != "triton_v2", "triton_v2 has no MoE hooks"
