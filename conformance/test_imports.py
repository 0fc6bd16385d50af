"""What LoRA's code imports from SGLang is there, under a test for CUDA and inside a function too."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_conformance.cases.types import ImportsCase


@pytest.mark.cases(1)
@given(case=st.just(ImportsCase()))
def test_every_import_resolves(conforms, case):
    conforms(case)
