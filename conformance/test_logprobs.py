"""Per-token logprobs agree with transformers holding the merged adapter, as an RL trainer computes them."""

import pytest
from hypothesis import given

from lora_conformance.strategies.layers import logprob_cases


@pytest.mark.cases(50)
@given(case=logprob_cases())
def test_logprobs_agree_with_the_trainer(conforms, case):
    """For a dense, a MoE and a latent-attention model, under TP, EP and DP attention."""
    conforms(case)
