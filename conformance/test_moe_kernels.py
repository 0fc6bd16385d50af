"""The MoE LoRA kernels add each token's update. Base-model tokens and non-local routes stay as they were."""

import pytest
from hypothesis import given

from lora_conformance.strategies.kernels import moe_kernel_cases


@pytest.mark.cases(350)
@given(case=moe_kernel_cases(virtual=False))
def test_classic_kernels_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(350)
@given(case=moe_kernel_cases(virtual=True))
def test_virtual_expert_kernels_match_the_reference(conforms, case):
    conforms(case)
