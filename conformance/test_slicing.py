"""A loaded slot holds its rank's rows and columns, so that the ranks together hold the whole adapter."""

import pytest
from hypothesis import given

from lora_conformance.strategies import serving
from lora_conformance.strategies.pool import inkling_expert_cases, pool_cases


@pytest.mark.cases(95)
@given(case=pool_cases("slicing", serving.attention))
def test_every_rank_gets_its_query_rows_and_whole_kv_heads(conforms, case):
    conforms(case)


@pytest.mark.cases(60)
@given(case=pool_cases("slicing", serving.experts))
def test_every_rank_gets_its_share_of_its_own_experts(conforms, case):
    """Local slot i holds the rank's i-th expert, cut by the MoE-TP rank."""
    conforms(case)


@pytest.mark.cases(60)
@given(case=inkling_expert_cases())
def test_every_rank_gets_a_slice_of_each_of_inklings_shared_experts(conforms, case):
    conforms(case)


@pytest.mark.cases(80)
@given(case=pool_cases("slicing", serving.anywhere))
def test_every_other_layer_is_cut_like_its_base_weight(conforms, case):
    conforms(case)
