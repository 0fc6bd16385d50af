"""At production's batch sizes, on every backend, a wrapped layer equals the layer with the adapter merged in."""

import pytest
from hypothesis import given

from lora_conformance.strategies import crowds, serving

pytestmark = pytest.mark.not_in_smoke


@pytest.mark.cases(32)
@given(case=crowds.crowded_cases(serving.anywhere))
def test_dense_layers_match_in_a_crowded_batch(conforms, case):
    """Up to 512 requests, 32 adapters and 4,100 tokens, in a graph or not."""
    conforms(case)


@pytest.mark.cases(10)
@given(case=crowds.crowded_cases(serving.experts))
def test_experts_match_in_a_crowded_batch(conforms, case):
    conforms(case)
