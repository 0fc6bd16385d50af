"""Base weights can be replaced under LoRA."""

import pytest
from hypothesis import given

from lora_conformance.strategies.loading import packing_cases, update_cases


@pytest.mark.cases(60)
@given(case=update_cases())
def test_any_chunking_of_an_update_gives_the_same_weights(conforms, case):
    """Restore and post-process reach each base layer once, and never a wrapper."""
    conforms(case)


@pytest.mark.cases(30)
@given(case=packing_cases())
def test_packed_experts_get_the_same_graph_buffers(conforms, case):
    conforms(case)
