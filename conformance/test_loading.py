"""Every weight that goes in is applied or refused."""

import pytest
from hypothesis import given

from lora_conformance.strategies import histories, loading


@pytest.mark.cases(180)
@given(case=loading.adapter_file_cases(moe=False))
def test_every_tensor_of_a_dense_adapter_is_accounted_for(conforms, case):
    conforms(case)


@pytest.mark.cases(100)
@given(case=loading.adapter_file_cases(moe=True))
def test_every_tensor_of_an_expert_adapter_is_accounted_for(conforms, case):
    conforms(case)


@pytest.mark.cases(16)
@given(case=loading.key_order_cases())
def test_shared_and_numbered_keys_load_in_any_order(conforms, case):
    conforms(case)


@pytest.mark.cases(40)
@given(case=loading.vocabulary_file_cases())
def test_the_embeddings_and_the_lm_head_load_under_every_name(conforms, case):
    """Copies of their base weights, which PEFT saves too, change nothing."""
    conforms(case)


@pytest.mark.cases(60)
def test_an_output_depends_on_no_history(conforms):
    """Not on the slot, on what it held before, on when the adapter came, or on its neighbours."""
    conforms.in_every_history(histories.AdapterLife)


@pytest.mark.cases(30)
@given(case=loading.tensor_cases())
def test_adapters_sent_as_tensors_equal_those_from_disk(conforms, case):
    """One payload goes to each rank, and a wrong count or data-parallel replicas are refused."""
    conforms(case)
