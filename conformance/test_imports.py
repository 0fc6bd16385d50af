"""What LoRA's code imports from SGLang is there, under a test for CUDA and inside a function too."""

import pytest
from hypothesis import given

from lora_conformance.strategies.hardware import import_cases


@pytest.mark.cases(1)
@given(case=import_cases())
def test_every_import_resolves(conforms, case):
    conforms(case)
