"""Real ranks together give what the unsharded model gives."""

import pytest
from hypothesis import given

from lora_conformance.strategies import serving
from lora_conformance.strategies.layers import dp_cases, layer_cases
from lora_conformance.strategies.triton_v2 import layers_on_ranks


@pytest.mark.cases(56)
@given(case=layer_cases(serving.anywhere, ranks=True))
def test_sharded_dense_layers_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(28)
@given(case=layer_cases(serving.experts, ranks=True))
def test_the_moe_layer_matches_for_any_tp_and_ep(conforms, case):
    conforms(case)


@pytest.mark.cases(18)
@pytest.mark.not_in_smoke
@given(case=layers_on_ranks())
def test_triton_v2_matches_for_any_tp_and_ep(conforms, case):
    """Under EP, most routes are to another rank's experts."""
    conforms(case)


@pytest.mark.cases(30)
@given(case=dp_cases())
def test_under_dp_attention_each_token_gets_its_own_adapter(conforms, case):
    """Whatever the other ranks hold, and with idle ranks too."""
    conforms(case)


@pytest.mark.cases(20)
@given(case=dp_cases(graphs=True))
def test_so_does_each_token_in_a_decode_graph_under_dp_attention(conforms, case):
    conforms(case)
