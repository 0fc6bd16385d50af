"""A server that someone else has started, held to laws that need no reference model and no base weights."""

import pytest
from hypothesis import given

from lora_conformance.strategies import server

pytestmark = pytest.mark.needs("server")


@pytest.mark.cases(10_000)
@pytest.mark.needs("adapter")
def test_your_adapter_acts_like_its_repaired_form(conforms):
    """And each of its modules has an effect."""
    for case in server.own_adapters():
        conforms(case)


@pytest.mark.cases(32)
@given(cases=server.single_modules())
def test_each_module_expert_and_kv_head_has_an_effect(conforms, cases):
    for case in cases:
        conforms(case)


@pytest.mark.cases(6)
@given(case=server.zero_products())
def test_a_product_of_zero_acts_like_the_base_model(conforms, case):
    conforms(case)


@pytest.mark.cases(8)
@given(case=server.two_forms())
def test_two_forms_of_one_update_agree(conforms, case):
    conforms(case)


@pytest.mark.cases(8)
@given(case=server.neighbourhoods())
def test_a_request_does_not_depend_on_its_neighbours_adapters(conforms, case):
    conforms(case)


@pytest.mark.cases(5)
@given(case=server.decodes())
def test_decode_agrees_with_prefill(conforms, case):
    conforms(case)


@pytest.mark.cases(5)
@given(case=server.reloads())
def test_a_reload_or_an_eviction_changes_nothing(conforms, case):
    conforms(case)
