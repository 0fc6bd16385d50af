"""On one rank and on every backend, a wrapped layer equals the layer with the adapter merged in."""

import pytest
from hypothesis import given

from lora_conformance.strategies import hardware, layers, serving, triton_v2


@pytest.mark.cases(220)
@given(case=layers.layer_cases(serving.dense))
def test_dense_layers_match_the_reference(conforms, case):
    """Attention, latent attention, MLPs, shared experts and recurrent projections."""
    conforms(case)


@pytest.mark.cases(110)
@given(case=layers.tiled_cases())
def test_long_requests_and_large_ranks_match_past_the_first_tile(conforms, case):
    conforms(case)


@pytest.mark.cases(130)
@given(case=layers.layer_cases(serving.vocabulary))
def test_embeddings_and_the_lm_head_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(64)
@given(case=layers.absorbed_cases())
def test_absorbed_latent_attention_gets_kv_b_projs_update(conforms, case):
    """A decode never calls kv_b_proj. Its update is folded into the queries and the outputs."""
    conforms(case)


@pytest.mark.cases(24)
@pytest.mark.needs("cpu")
@given(case=layers.tuned_shape_cases())
def test_csgmv_matches_at_the_widths_that_it_is_tuned_for(conforms, case):
    conforms(case)


@pytest.mark.cases(64)
@given(case=layers.layer_cases(serving.experts))
def test_the_whole_moe_layer_matches_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(4)
@pytest.mark.not_in_smoke
@given(case=hardware.tuned_tile_cases())
def test_the_moe_layer_matches_with_any_cards_tiles(conforms, case):
    conforms(case)


@pytest.mark.cases(90)
@given(case=layers.layer_cases(serving.anywhere, graphs=True))
def test_graph_padded_batches_match_the_reference(conforms, case):
    """Graphs are captured with base-model requests, and replayed with other batches."""
    conforms(case)


@pytest.mark.cases(24)
@given(case=layers.layer_cases(serving.experts, graphs=True))
def test_the_moe_layer_matches_in_a_graph(conforms, case):
    """Beside a shared expert, it also leaves its input as it was."""
    conforms(case)


@pytest.mark.cases(70)
@given(case=layers.shrinking_graph_cases())
def test_a_larger_batch_leaves_nothing_behind_in_a_graph(conforms, case):
    conforms(case)


@pytest.mark.cases(24)
@pytest.mark.not_in_smoke
@given(case=layers.long_graph_cases())
def test_a_short_prefill_after_a_long_one_in_the_same_graph(conforms, case):
    conforms(case)


@pytest.mark.cases(84)
@given(case=layers.layer_cases(serving.anywhere, ["triton_v2"]))
def test_triton_v2_dense_layers_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(60)
@given(case=layers.layer_cases(serving.experts, ["triton_v2"]))
def test_triton_v2_experts_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(9)
@pytest.mark.not_in_smoke
@given(case=triton_v2.many_route_cases())
def test_triton_v2_sorts_many_routes(conforms, case):
    conforms(case)


@pytest.mark.cases(48)
@pytest.mark.not_in_smoke
@given(case=triton_v2.wide_decode_cases())
def test_triton_v2_decodes_at_real_widths(conforms, case):
    conforms(case)


@pytest.mark.cases(30)
@pytest.mark.not_in_smoke
@given(case=triton_v2.tuned_expert_cases())
def test_triton_v2_follows_each_cards_plans_for_experts(conforms, case):
    conforms(case)


@pytest.mark.cases(8)
@pytest.mark.not_in_smoke
@given(case=triton_v2.untuned_expert_cases())
def test_triton_v2_serves_experts_too_wide_for_its_tuned_plans(conforms, case):
    conforms(case)


@pytest.mark.cases(30)
@pytest.mark.not_in_smoke
@given(case=triton_v2.layers_in_graphs())
def test_triton_v2_matches_in_a_graph(conforms, case):
    conforms(case)


@pytest.mark.cases(15)
@given(case=layers.published_twin_cases())
def test_small_twins_of_published_models_match_the_reference(conforms, case):
    conforms(case)


@pytest.mark.cases(8)
@pytest.mark.not_in_smoke
@pytest.mark.needs("cpu")
@given(case=layers.far_slot_cases())
def test_a_slot_past_element_two_to_the_31_is_read_right(conforms, case):
    conforms(case)
