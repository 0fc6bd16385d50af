"""The MoE LoRA kernels add each token's update. Base-model tokens and non-local routes stay as they were."""

import pytest
from hypothesis import given

from lora_conformance.strategies.kernels import alignment_cases, bare_hook_cases, moe_kernel_cases


@pytest.mark.cases(140)
@given(case=moe_kernel_cases(virtual=False))
def test_classic_kernels_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(140)
@given(case=moe_kernel_cases(virtual=True))
def test_virtual_expert_kernels_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(200)
@given(case=bare_hook_cases())
def test_each_hook_on_its_own_matches_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(300)
@pytest.mark.needs("cpu")
@given(case=alignment_cases(cuda=False))
def test_python_aligners_put_every_route_in_its_block(conforms, case):
    conforms(case)
