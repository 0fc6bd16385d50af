"""What the interpreter ran also compiles for a GPU."""

import pytest
from hypothesis import given

from lora_conformance.strategies.layers import any_kernel_cases


@pytest.mark.cases(70)
@pytest.mark.needs("compiler")
@given(case=any_kernel_cases())
def test_launched_kernels_compile(conforms, case):
    conforms.and_compiles(case)
