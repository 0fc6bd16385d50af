"""The kinds of check that take a described model, from its pool alone to the whole engine."""

from collections.abc import Iterator
from typing import Any, Literal

from ...models.family import Rules
from ...models.registry import family_of
from .. import (
    activations,
    engine_facts,
    engine_rules,
    facts,
    limits,
    model_files,
    quantized,
    validity,
    wording,
)
from ..history import History
from ..noise import Floats, Ints
from ..sites import targeted_sites
from ..types import Batch, EngineCase, Load, Model, Request, ServingCase, Tier
from . import CheckKind, Size


class ServingKind(CheckKind[ServingCase]):
    # Those of `validity.SPECIAL_OPTIONS` that a case may use.
    options: tuple[str, ...] = ()
    # All ranks run at once and talk to each other, over loaded base weights.
    live = False
    # The MoE hooks are called on their own, without the base layer.
    calls_hooks = False
    # sparse: sums stay exact. chained: so they do through both of an expert's matrices. distinct: every entry
    # tells where it came from. unit-rows: depth does not overflow.
    weights: Literal["sparse", "chained", "distinct", "unit-rows"] = "sparse"

    def own_rules(self, case: ServingCase) -> Rules:
        yield from ()

    def rules(self, case: ServingCase) -> Rules:
        yield type(case) is ServingCase, f"the {self.name} check takes a case of the type serving"
        yield from validity.serving_rules(case)
        yield from History(case.server.slots, case.adapters).rules(case)
        yield from self.own_rules(case)

    def sizes(self, case: ServingCase, device: str) -> Iterator[Size]:
        return limits.serving_sizes(case, device, whole_model=case.layout.dp > 1)

    def facts(self, case: ServingCase, adapter: int | None) -> set[str]:
        return facts.serving_facts(case, adapter)

    def possible_facts(self) -> set[str]:
        return facts.possible_serving_facts()

    def describe(self, case: ServingCase) -> Iterator[str]:
        return wording.describe_serving(case)

    def tiers(self, model: Model, adapts_experts: bool) -> tuple[Tier, ...]:
        """The tiers that are worth drawing."""
        return ("exact",)

    def further_weights(self, case: ServingCase) -> dict[str, Floats]:
        """The base weights beside those of the sites. Any that are left out are zero."""
        return {}

    def scored_ids(self, case: ServingCase, step: int) -> Ints | None:
        """The token whose logprob is taken at each position, if any is."""
        return None

    def simplest_batch(self, adapter: int | None) -> Batch:
        return Batch((Request(adapter),))

    def reasons_to_refuse(self, case: ServingCase) -> set[str]:
        """Why a release might decline the case under this check alone."""
        return set()


def _something_runs(case: ServingCase) -> Rules:
    yield case.batches or any(isinstance(step, Load) and step.flaw for step in case.steps), "nothing is run"


def _has_moe_hooks(case: ServingCase) -> Rules:
    on_experts = any(site.experts for site in targeted_sites(case))
    yield case.layout.tp == 1 and on_experts, f"{case.check} needs experts, at tp 1"
    yield case.server.backend != "triton_v2", "triton_v2 has no MoE hooks"


class _PoolKind(ServingKind):
    options = ("whole_dense_mlps", "a family with no forward pass")

    def own_rules(self, case: ServingCase) -> Rules:
        yield not case.steps, f"the {self.name} check has no steps"


class _Sizing(_PoolKind):
    name = "sizing"
    allocates_only = True


class _Slicing(_PoolKind):
    name = "slicing"
    weights = "distinct"

    def own_rules(self, case: ServingCase) -> Rules:
        yield from super().own_rules(case)
        for adapter in case.adapters:
            yield not adapter.rank_pattern, "the slicing check takes one rank for each adapter"
            yield adapter.at_startup, "the slicing check loads at start-up"


class _Packing(ServingKind):
    name = "packing"
    options = ("packing", "a weight update")

    def own_rules(self, case: ServingCase) -> Rules:
        model = case.model
        yield model.packing in ("wna16", "marlin"), "the packing check needs 4-bit experts"
        yield from _has_moe_hooks(case)
        yield case.server.graph_batch, "the packing check needs a graph"
        yield not case.batches, "the packing check runs no batch"
        yield model.hidden % 128 == 0 and model.expert_inner % 128 == 0, "packed widths are multiples of 128"


class _MoeKernels(ServingKind):
    name = "moe-kernels"
    options = ("slots_before", "remote_routes", "bare", "fused_shared_expert")
    calls_hooks = True

    def own_rules(self, case: ServingCase) -> Rules:
        yield from _has_moe_hooks(case)
        yield from _something_runs(case)

    def tiers(self, model: Model, adapts_experts: bool) -> tuple[Tier, ...]:
        return "exact", "real"


class _Layers(ServingKind):
    name = "layers"
    options = ("slots_before", "tokens_before", "routed_scale", "packing", "a weight update")
    live = True
    weights = "chained"

    def own_rules(self, case: ServingCase) -> Rules:
        if case.model.packing != "none":
            yield case.tier == "exact", "quantized values are for the exact tier"
            yield from quantized.rules(case)
        yield from _something_runs(case)

    def tiers(self, model: Model, adapts_experts: bool) -> tuple[Tier, ...]:
        rounds_anyway = adapts_experts and not family_of(model).exact_activation
        return ("real",) if rounds_anyway else ("exact", "real")


class _WholeModelKind(ServingKind):
    """The whole forward pass runs, from token ids to logprobs."""

    options: tuple[str, ...] = ("a weight update",)
    live = True
    weights = "unit-rows"

    def own_rules(self, case: ServingCase) -> Rules:
        yield family_of(case.model).whole_forward, validity.no_forward_pass(case.model)

    def sizes(self, case: ServingCase, device: str) -> Iterator[Size]:
        return limits.serving_sizes(case, device, whole_model=True)

    def tiers(self, model: Model, adapts_experts: bool) -> tuple[Tier, ...]:
        return ("real",)

    def further_weights(self, case: ServingCase) -> dict[str, Floats]:
        return model_files.norms_and_routers(case)

    def reasons_to_refuse(self, case: ServingCase) -> set[str]:
        # Such a router scores a group of experts by its best two.
        is_alone = family_of(case.model).router == "sigmoid" and case.model.experts == 1
        return {"one expert in a group"} if is_alone else set()


class _Logprobs(_WholeModelKind):
    name = "logprobs"

    def own_rules(self, case: ServingCase) -> Rules:
        yield from super().own_rules(case)
        yield from _something_runs(case)
        yield not (case.server.graph_batch or case.server.graph_tokens), "logprobs are taken without graphs"
        for batch in case.batches:
            yield all(request.tokens for request in batch.requests), "logprobs need a token in every request"
            whole = batch.mode == "prefill" and batch.scores_prompt and not batch.decoding_ranks
            yield whole, "logprobs score whole prompts"

    def scored_ids(self, case: ServingCase, step: int) -> Ints:
        return activations.scored_ids(case, step)

    def simplest_batch(self, adapter: int | None) -> Batch:
        return Batch((Request(adapter),), scores_prompt=True)


class _Histories(_WholeModelKind):
    name = "history"
    starts_engine = True
    options = ("a weight update", "packing")

    def rules(self, case: Any) -> Rules:
        yield isinstance(case, EngineCase), "the history check takes a case of the type engine"
        yield from validity.serving_rules(case)
        yield from self.own_rules(case)
        yield from engine_rules.rules(case)
        if case.model.packing != "none":
            yield from quantized.rules(case)

    def sizes(self, case: Any, device: str) -> Iterator[Size]:
        yield from super().sizes(case, device)
        yield from limits.engine_sizes(case)

    def facts(self, case: Any, adapter: int | None) -> set[str]:
        own = {name for name, has in engine_facts.OF_HISTORIES.items() if has(case)}
        return own | super().facts(case, adapter)

    def possible_facts(self) -> set[str]:
        return set(engine_facts.OF_HISTORIES)

    def describe(self, case: Any) -> Iterator[str]:
        return wording.describe_engine(case)


KINDS = (_Sizing(), _Slicing(), _Packing(), _MoeKernels(), _Layers(), _Logprobs(), _Histories())
