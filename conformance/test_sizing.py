"""The pool's buffers have the shapes that the wrapped layers need, on every rank."""

import pytest
from hypothesis import given

from lora_conformance.strategies import serving
from lora_conformance.strategies.pool import pool_cases, published_sizing_cases


@pytest.mark.cases(80)
@given(case=pool_cases("sizing", serving.attention))
def test_attention_buffers_hold_whole_kv_heads(conforms, case):
    """KV heads are replicated, not split, once ranks outnumber them."""
    conforms(case)


@pytest.mark.cases(80)
@given(case=pool_cases("sizing", serving.anywhere))
def test_every_target_module_has_buffers_of_its_shard(conforms, case):
    """Experts are split by EP and MoE-TP, and the shared side of a shared-outer adapter has one."""
    conforms(case)


@pytest.mark.cases(24)
@given(case=published_sizing_cases())
def test_published_models_fit_at_their_true_sizes(conforms, case):
    conforms(case)
