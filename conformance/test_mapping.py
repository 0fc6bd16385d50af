"""Each token maps to its adapter's slot. A position that no segment covers maps to -1."""

import pytest
from hypothesis import given

from lora_conformance.strategies.kernels import mapping_cases


@pytest.mark.cases(1050)
@given(case=mapping_cases(on_kernel=True))
def test_the_triton_kernel_maps_every_position(conforms, case):
    conforms(case)


@pytest.mark.cases(1050)
@given(case=mapping_cases(on_kernel=False))
def test_the_torch_fallback_maps_every_position(conforms, case):
    conforms(case)
