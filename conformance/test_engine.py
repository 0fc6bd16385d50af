"""SGLang's whole engine, whatever its clients do and whenever they do it.

Every history is held to the same claims:

1. Each logprob is the trainer's for that request's adapter, whatever else is in the batch or the cache.
2. The engine stays alive. A bad request or load fails alone, with a message.
3. Every call returns, and afterwards every adapter can be unloaded, loaded again and served.
4. What the engine reports as loaded is what it serves, and it holds no tensor of what is unloaded.
5. Its ranks schedule the same batches, and its streams do not race.
"""

import pytest
from hypothesis import given

from lora_conformance.strategies import engine_histories as histories


@pytest.mark.cases(20)
@given(case=histories.busy_engines())
def test_each_request_gets_its_own_adapter(conforms, case):
    """With more adapters than slots, shared prefixes, chunked prefills and a KV pool that runs out."""
    conforms(case)


@pytest.mark.cases(20)
@given(case=histories.troubled_engines())
def test_an_aborted_or_bad_request_ends_alone(conforms, case):
    conforms(case)


@pytest.mark.cases(24)
@given(case=histories.changing_engines())
def test_adapters_come_and_go_beside_requests(conforms, case):
    conforms(case)


@pytest.mark.cases(14)
@given(case=histories.training_engines())
def test_an_rl_step_takes_effect(conforms, case):
    """Pause in any mode, update the base weights or swap the adapter, flush, and continue. Or many swaps."""
    conforms(case)


@pytest.mark.cases(8)
@pytest.mark.needs("cpu")
@pytest.mark.not_in_smoke
@given(case=histories.sleeping_engines())
def test_adapters_outlast_a_release_of_memory(conforms, case):
    """By tag and in any order, with adapters loaded, pinned or in use. What SGLang discards is poisoned."""
    conforms(case)


@pytest.mark.cases(4)
@pytest.mark.not_in_smoke
@given(case=histories.quantized_training_engines())
def test_quantized_weights_can_be_replaced(conforms, case):
    """FP8 and 4-bit, from disk and from tensors."""
    conforms(case)


@pytest.mark.cases(6)
@pytest.mark.not_in_smoke
@given(case=histories.copying_engines())
def test_an_overlapped_copy_can_be_given_up(conforms, case):
    """By an abort, a hang-up or an unload."""
    conforms(case)


@pytest.mark.cases(6)
@pytest.mark.not_in_smoke
@given(case=histories.engines_with_a_session())
def test_each_turn_of_a_session_gets_its_own_adapter(conforms, case):
    """That goes for the keys and values of the earlier turns too. A turn that changes adapter may be refused."""
    conforms(case)


@pytest.mark.cases(4)
@pytest.mark.needs("cpu")
@pytest.mark.not_in_smoke
@given(case=histories.decode_servers())
def test_a_decode_server_serves_each_adapter(conforms, case):
    conforms(case)


@pytest.mark.cases(3)
@pytest.mark.not_in_smoke
@given(case=histories.crowded_engines())
def test_a_crowd_of_requests_is_served(conforms, case):
    conforms(case)


@pytest.mark.cases(8)
@pytest.mark.needs("cpu")
@pytest.mark.not_in_smoke
@given(case=histories.tiered_engines())
def test_the_cache_tiers_keep_adapters_apart(conforms, case):
    conforms(case)


@pytest.mark.cases(4)
@pytest.mark.needs("cpu")
@pytest.mark.not_in_smoke
@given(case=histories.speculating_engines())
def test_speculation_keeps_each_requests_adapter(conforms, case):
    conforms(case)


@pytest.mark.cases(10)
@pytest.mark.not_in_smoke
@given(case=histories.engines_on_any_backend())
def test_any_backend_serves_a_history(conforms, case):
    conforms(case)


@pytest.mark.cases(8)
@pytest.mark.not_in_smoke
@given(case=histories.engines_on_two_ranks())
def test_two_ranks_serve_a_history(conforms, case):
    """Under TP, EP, a pipeline and DP attention."""
    conforms(case)


@pytest.mark.cases(7)
@pytest.mark.not_in_smoke
@pytest.mark.needs("cpu")
@given(case=histories.ranks_short_of_slots())
def test_ranks_that_differ_schedule_alike(conforms, case):
    """They differ in when a copy ends, in their clocks, and in the order of their sets."""
    conforms(case)


@pytest.mark.cases(1)
@pytest.mark.not_in_smoke
@given(case=histories.seed_contract_cases())
def test_a_trainer_can_serve_its_shared_outer_adapter(conforms, case):
    """On a latent-attention MoE under DP attention: a chunked update, then one payload for each rank."""
    conforms(case)


@pytest.mark.cases(3)
@pytest.mark.not_in_smoke
@pytest.mark.needs("cpu")
@given(case=histories.http_servers(workers=1))
def test_the_http_server_serves_a_history(conforms, case):
    """Its routes for loads and unloads, `model:adapter` names, and clients that hang up on a stream."""
    conforms(case)


@pytest.mark.cases(1)
@pytest.mark.not_in_smoke
@pytest.mark.needs("cpu")
@given(case=histories.http_servers(workers=2))
def test_two_tokenizer_workers_serve_alike(conforms, case):
    conforms(case)


@pytest.mark.cases(1)
@pytest.mark.not_in_smoke
@pytest.mark.needs("cpu")
@given(case=histories.servers_asked_on_every_route("generates"))
def test_every_route_serves_the_adapter_that_it_is_asked_for(conforms, case):
    conforms(case)


@pytest.mark.cases(1)
@pytest.mark.not_in_smoke
@pytest.mark.needs("cpu")
@given(case=histories.servers_asked_on_every_route("embeds"))
def test_so_does_every_route_of_an_embedding_server(conforms, case):
    conforms(case)


@pytest.mark.cases(3)
@pytest.mark.not_in_smoke
@given(case=histories.engines_with_an_odd_adapter())
def test_an_odd_adapter_is_served_or_turned_down(conforms, case):
    conforms(case)


@pytest.mark.cases(12)
@pytest.mark.needs("cpu")
@pytest.mark.needs("pinned")
@pytest.mark.not_in_smoke
def test_pinned_histories_conform_or_are_known(conforms):
    conforms.in_every_pinned_history()
