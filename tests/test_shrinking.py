"""Shrinking reaches the smallest case that keeps a condition, from whatever case it starts."""

import random

import hypothesis
import pytest

from lora_conformance.cases import smaller
from lora_conformance.cases.facts import facts
from lora_conformance.cases.types import (
    Adapter,
    Batch,
    Layout,
    MappingCase,
    MappingStep,
    Model,
    Server,
    ServingCase,
)
from lora_conformance.cases.validity import problem
from lora_conformance.models.family import MOE
from lora_conformance.strategies import kernels, layers, serving


def smallest(strategy, condition, seed):
    start = hypothesis.find(
        strategy,
        condition,
        settings=hypothesis.settings(phases=[hypothesis.Phase.generate], database=None, max_examples=2000),
        random=random.Random(seed),
    )
    return smaller.reduce(start, condition, budget=400)


@pytest.mark.parametrize("seed", range(4))
def test_replicated_kv_heads_shrink_to_two_ranks_two_heads_and_one_token(seed):
    def condition(case):
        return {"replicated-kv", "target=v_proj"} <= facts(case)

    case = smallest(layers.layer_cases(serving.attention, ranks=True), condition, seed)
    assert (case.layout, case.model) == (Layout(tp=2), Model(heads=2, kv_heads=1))
    assert case.adapters == (Adapter(targets=("v_proj",)),)
    assert [batch.tokens for batch in case.batches] == [1]


@pytest.mark.parametrize("seed", range(4))
def test_gated_virtual_experts_shrink_to_one_expert_and_one_token(seed):
    def condition(case):
        return {"virtual-experts", "gated-experts"} <= facts(case) and case.batches[0].requests[
            0
        ].adapter is not None

    case = smallest(kernels.moe_kernel_cases(virtual=True), condition, seed)
    assert case.model == Model("qwen3_moe", (MOE,), experts=1, top_k=1)
    assert case.server == Server(virtual_experts=True, slots=case.server.slots)
    assert case.steps == (Batch(),)
    assert [adapter.rank for adapter in case.adapters] == [1]


@pytest.mark.parametrize("seed", range(4))
def test_a_foreign_token_shrinks_to_one(seed):
    case = smallest(
        kernels.mapping_cases(on_kernel=False), lambda case: "foreign-tokens" in facts(case), seed
    )
    assert case == MappingCase(slot_ranks=case.slot_ranks[:1], steps=(MappingStep(foreign=1),))


def test_shrinking_tries_valid_cases_only_and_keeps_to_its_budget(pinned_case):
    tried = []
    start = pinned_case("kv-replication-qwen3.5-tp8")
    assert smaller.reduce(start, lambda case: tried.append(case), budget=20) == start
    assert len(set(tried)) == 20
    assert {problem(case) for case in tried} == {None}


def test_three_ranks_shrink_to_two_although_no_width_divides_by_both():
    model = Model("qwen3_moe", (MOE,), heads=3, inner=3, experts=3, top_k=1, expert_inner=72, vocab=129)
    start = ServingCase("sizing", model, Layout(3), adapters=(Adapter(targets=("q_proj",)),))
    case = smaller.reduce(start, lambda case: "replicated-kv" in facts(case), budget=50)
    assert (case.layout, case.model) == (Layout(2), Model(heads=2))
