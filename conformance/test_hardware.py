"""What only a GPU can show. There, the graph and tensor properties also use real graphs and CUDA tensors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_conformance.strategies.hardware import far_expert_cases, far_token_cases
from lora_conformance.strategies.kernels import alignment_cases, production_cases


@pytest.mark.cases(1000)
@pytest.mark.needs("gpu")
@given(case=alignment_cases(cuda=True))
def test_cuda_aligners_put_every_route_in_its_block(conforms, case):
    conforms(case)


@pytest.mark.cases(1)
@pytest.mark.needs("gpu")
@pytest.mark.parametrize("virtual", [False, True], ids=["classic", "virtual"])
@pytest.mark.parametrize("name", ["Kimi-K2.5", "Qwen3.5-35B-A3B"])
@given(data=st.data())
def test_production_sizes_match_the_reference(conforms, name, virtual, data):
    """One MoE layer. With virtual experts, there are over 1,024 of them."""
    conforms(data.draw(production_cases(name, virtual)))


@pytest.mark.cases(60)
@pytest.mark.needs("gpu")
@given(case=far_token_cases())
def test_a_token_past_element_two_to_the_31_is_served_right(conforms, case):
    conforms(case)


@pytest.mark.cases(2)
@pytest.mark.needs("gpu")
@given(case=far_expert_cases())
def test_an_expert_past_element_two_to_the_31_is_read_right(conforms, case):
    conforms(case)
