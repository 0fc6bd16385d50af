"""At production's batch sizes, on every backend, a wrapped layer equals the layer with the adapter merged in."""

import pytest
from hypothesis import given

from lora_conformance.strategies import crowds, serving

pytestmark = pytest.mark.not_in_smoke


@pytest.mark.cases(28)
@given(case=crowds.crowded_cases(serving.anywhere))
def test_a_crowded_batch_matches_on_dense_layers(conforms, case):
    """Up to 512 requests, 32 adapters and 4,100 tokens, in a graph or not."""
    conforms(case)


@pytest.mark.cases(10)
@given(case=crowds.crowded_cases(serving.experts))
def test_a_crowded_batch_matches_on_experts(conforms, case):
    conforms(case)
