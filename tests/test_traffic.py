"""What `ci` draws meets faults that only production's traffic and a trainer's loop show."""

import ci_cases
import pytest
from msgspec.structs import replace

from lora_conformance.cases.recipes import AdapterRecipe, Recipe
from lora_conformance.cases.types import (
    Adapter,
    Control,
    Engine,
    EngineCase,
    Generate,
    Layer,
    Model,
    Prompt,
    Server,
    TimedLoad,
    Timing,
)
from lora_conformance.harness import known
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.search import adapter_folders, architectures, quantization
from lora_conformance.harness.workers.launcher import fork_server
from lora_conformance.harness.workers.messages import Hello

# Runs in the worker. A file says which fault is on.
FAULTS = """
import copy, functools, pathlib
from sglang.srt.entrypoints.openai.serving_base import OpenAIServingBase
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8FP8MoEMethod
from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.session.session_controller import Session
from sglang.srt.utils import torch_memory_saver_adapter

def fault(name, owner, method):
    stock = getattr(owner, method)
    def plant(faulty):
        @functools.wraps(stock)
        def either(*args, **kwargs):
            if pathlib.Path(SWITCH).read_text() == name:
                return faulty(stock, *args, **kwargs)
            return stock(*args, **kwargs)
        setattr(owner, method, either)
    return plant

by_path, kept = {}, []

@fault("a cache keyed by path", LoRAAdapter, "initialize_weights")
def _(stock, adapter):
    stock(adapter)
    adapter.layers = copy.deepcopy(by_path.setdefault(adapter.config.path, adapter.layers))

@fault("an unloaded adapter is kept", LoRAManager, "_unload_lora_adapter")
def _(stock, manager, reference):
    kept.append(manager.loras.get(reference.lora_id))
    return stock(manager, reference)

@fault("the pool is released with the weights", LoRAManager, "init_memory_pool")
def _(stock, manager):
    with torch_memory_saver_adapter._memory_saver.region("weights"):
        stock(manager)

@fault("a load waits for the end of a pause", TokenizerManager, "load_lora_adapter")
async def _(stock, manager, *args):
    async with manager.is_pause_cond:
        await manager.is_pause_cond.wait_for(lambda: not manager.is_pause)
    return await stock(manager, *args)

def only(served):
    def prepare(stock, manager, batch):
        batch = copy.copy(batch)
        batch.lora_ids = served(batch, batch.lora_ids)
        return stock(manager, batch)
    return prepare

@fault("decoding ends at 64 requests", LoRAManager, "prepare_lora_batch")
@only
def _(batch, ids):
    return ids[:64] + ids[:1] * len(ids[64:]) if batch.forward_mode.is_decode() else ids

@fault("a batch ends at 16 adapters", LoRAManager, "prepare_lora_batch")
@only
def _(batch, ids):
    first = list(dict.fromkeys(ids))[:16]
    return [one if one in first else first[0] for one in ids]

@fault("a session keeps its first adapter", Session, "create_req")
def _(stock, session, *args, **kwargs):
    request = stock(session, *args, **kwargs)
    request.lora_id = vars(session).setdefault("first_adapter", request.lora_id)
    return request

@fault("chat drops the adapter", OpenAIServingBase, "_resolve_lora_path")
def _(stock, route, *args):
    return None if "Chat" in type(route).__name__ else stock(route, *args)

@fault("channel scales are reversed", W8A8FP8MoEMethod, "get_triton_quant_info")
def _(stock, method, layer):
    info = stock(method, layer)
    if "lora" in __import__("sys")._getframe(3).f_code.co_filename.rpartition("/srt/")[2]:
        info.w2_scale = info.w2_scale.flip(1)
    return info

@fault("a method lacks what LoRA asks of it", W8A8FP8MoEMethod, "get_triton_quant_info")
def _(_, method, layer):
    return FusedMoEMethodBase.get_triton_quant_info(method, layer)
"""


@pytest.fixture(scope="module")
def new_failures(pinned_release, tmp_path_factory):
    """The kinds of failure that a case has with a fault, and has not without."""
    folder = tmp_path_factory.mktemp("faults")
    switch, prelude = folder / "switch", folder / "faults.py"
    # What run_path has run loses its globals.
    prelude.write_text(f"exec({FAULTS!r}, {{'SWITCH': {str(switch)!r}}})")

    def failures(case, fault):
        switch.write_text(fault)
        return {found.key for found in judge.evaluate(case).failures}

    def kinds(case, fault):
        found = failures(case, fault)
        return {kind for kind, _ in found and found - failures(case, "none")}

    with fork_server(pinned_release.root, "cpu") as home:
        judge = Evaluator(pinned_release, "cpu", home, hello=Hello(prelude=(str(prelude),)))
        yield kinds
        judge.close()


@pytest.mark.parametrize(
    ("fault", "name", "kind"),
    [
        ("a cache keyed by path", "engine/an_rl_step_takes_effect", "wrong-value"),
        ("an unloaded adapter is kept", "engine/an_rl_step_takes_effect", "wrong-state"),
        ("a load waits for the end of a pause", "engine/an_rl_step_takes_effect", "hang"),
        ("the pool is released with the weights", "engine/adapters_outlast_a_release_of_memory", "wrong-value"),
        ("decoding ends at 64 requests", "crowds/a_crowded_batch_matches_on_dense_layers", "wrong-value"),
        ("decoding ends at 64 requests", "engine/a_crowd_of_requests_is_served", "wrong-value"),
        ("a batch ends at 16 adapters", "crowds/a_crowded_batch_matches_on_experts", "wrong-value"),
        ("a session keeps its first adapter", "engine/each_turn_of_a_session_gets_its_own_adapter", "wrong-value"),
        ("chat drops the adapter", "engine/every_route_serves_the_adapter_that_it_is_asked_for", "wrong-state"),
        ("channel scales are reversed", "quantized/layers_over_other_8_bit_weights_match_the_reference", "wrong-value"),
    ],
)  # fmt: skip
def test_a_generated_case_meets_the_fault(new_failures, fault, name, kind):
    cases = dict(ci_cases.by_property(seed=0))[name]
    assert kind in next(filter(None, (new_failures(case, fault) for case in cases)), ())


def test_a_method_that_lora_cannot_use_is_found_at_start_up(new_failures):
    recipe = Recipe("start-up", (AdapterRecipe(experts="shared-outer"),), backend="triton", dtype="bfloat16")
    launches = [one for one in quantization.launches({}, (), "0") if one[0] == "w8a8_fp8"]
    case = architectures.case_of(*next(quantization.pairs([recipe], launches)))
    assert new_failures(case, "a method lacks what LoRA asks of it") == {"crash"}


def test_each_kind_of_folder_meets_its_known_fault(judge):
    on_target, met = KnownOnTarget(known.load(), judge), []
    for pair in architectures.with_each_folder([Recipe()] * len(adapter_folders.EDITS)):
        case = architectures.case_of(*pair)
        met.append({name for one in on_target.outcome(case).faults for name in on_target.ids(case, one)})
    assert met == [{"saved-modules-dropped"}, {"empty-tensors-kill"}, {"other-files-loaded"}, met[0]]


QV, ONE_SLOT = Adapter(targets=("q_proj", "v_proj")), Server("float32", "torch_native", slots=1)
EVICTING_BEFORE_A_PAUSE = EngineCase(
    server=ONE_SLOT,
    adapters=(QV, replace(QV, at_startup=False)),
    engine=Engine(host_slots=1),
    steps=(TimedLoad(1), Generate(new_tokens=4, after=Timing(0)), Control("pause-in_place", Timing(1))),
    tier="real",
)
SPLIT_TWICE = EngineCase(
    model=Model(layers=(Layer(),) * 2),
    server=replace(ONE_SLOT, slots=2),
    adapters=(QV,) * 3,
    engine=Engine(
        host_slots=4, overlap_loading=True, drainer=True, pp=2, drain_after=3, copy_lag=2, clock_gain=100
    ),
    steps=(
        Generate(new_tokens=2),
        Generate((Prompt(1),), 2, after=Timing(0)),
        Generate((Prompt(2),), after=Timing(3)),
        Generate(new_tokens=8, after=Timing(1)),
    ),
    tier="real",
)


@pytest.mark.parametrize(
    ("case", "ids"),
    [
        (EVICTING_BEFORE_A_PAUSE, ["unload-waits-for-continue"]),
        (SPLIT_TWICE, ["overlap-load-splits-ranks", "drainer-splits-ranks"]),
    ],
)
def test_a_known_fault_is_named_in_a_rarer_form(judge, case, ids):
    on_target = KnownOnTarget(known.load(), judge)
    assert [on_target.ids(case, found) for found in on_target.outcome(case).faults] == [ids]
