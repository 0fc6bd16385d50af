"""What only a GPU can show. There, the graph and tensor properties also use real graphs and CUDA tensors."""

import pytest
from hypothesis import given

from lora_conformance.strategies.kernels import alignment_cases, production_cases


@pytest.mark.cases(1000)
@pytest.mark.needs("gpu")
@given(case=alignment_cases())
def test_cuda_aligners_put_every_route_in_its_block(conforms, case):
    conforms(case)


@pytest.mark.cases(40)
@pytest.mark.needs("gpu")
@given(case=production_cases())
def test_production_sizes_match_the_reference(conforms, case):
    conforms(case)
