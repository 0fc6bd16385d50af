"""Over quantized base weights, a wrapped layer equals the dequantized one with the adapter merged in."""

import pytest
from hypothesis import given

from lora_conformance.strategies.quantized import (
    four_bit_cases,
    fp8_cases,
    fp8_expert_plan_cases,
    other_8_bit_cases,
    update_cases,
)

pytestmark = pytest.mark.not_in_smoke


@pytest.mark.cases(20)
@given(case=fp8_cases())
def test_layers_over_fp8_weights_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(10)
@given(case=fp8_expert_plan_cases())
def test_triton_v2_matches_over_fp8_experts(conforms, case):
    conforms(case)


@pytest.mark.cases(20)
@given(case=four_bit_cases())
def test_experts_over_four_bit_weights_match_the_reference(conforms, case):
    """On the Triton runner, and on a GPU on Marlin's too."""
    conforms(case)


@pytest.mark.cases(30)
@given(case=other_8_bit_cases())
def test_layers_over_other_8_bit_weights_match_the_reference(conforms, case):
    """FP8 with a scale for each tensor or channel, and INT8 with one for each block or channel."""
    conforms(case)


@pytest.mark.cases(16)
@given(case=update_cases())
def test_an_update_of_quantized_weights_takes_effect(conforms, case):
    conforms(case)
