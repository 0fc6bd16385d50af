"""Each open finding has a control: its pinned case with only the cause taken away. That rules out our own code."""

import pytest
from msgspec.structs import replace

from lora_conformance.cases.adapter_files import PEFT_PREFIX
from lora_conformance.cases.refusals import may_be_refused
from lora_conformance.cases.types import AlignmentCase, Batch, Request, Segment

QKV = ("q_proj", "k_proj", "v_proj")


def adapter(**changes):
    return lambda case: replace(case, adapters=(replace(case.adapters[0], **changes),))


def server(**changes):
    return lambda case: replace(case, server=replace(case.server, **changes))


def renamed_embedding(case):
    tables = ("backbone.embeddings", "model.embed_tokens")
    pairs = [tuple(f"{PEFT_PREFIX}{table}.lora_embedding_{side}" for table in tables) for side in "AB"]
    return adapter(renames=tuple(pairs))(case)


def whole_prompts(case):
    return replace(case, steps=tuple(replace(step, scores_prompt=True) for step in case.steps))


CONTROLS = {
    "mixed-outer-keys": adapter(expert_format="packed"),
    "mixed-outer-keys-silent": adapter(key_order=0, source="safetensors"),
    "foreign-token-sentinel": lambda c: replace(c, steps=tuple(replace(step, foreign=0) for step in c.steps)),
    "expert-past-end": lambda c: replace(c, model=replace(c.model, fused_shared_expert=False)),
    "rslora-ignored": adapter(rslora=False),
    "q-without-v": adapter(targets=QKV),
    "one-sided-experts": server(listed_targets=("gate_up_proj", "down_proj")),
    "one-sided-experts-inkling": server(listed_targets=("gate_up_proj", "down_proj")),
    "peft-batched-experts": adapter(expert_format="numbered"),
    "late-shared-outer": server(declare_shared_outer=True),
    "late-shared-outer-down-only": lambda c: server(declare_shared_outer=True, targets="all")(
        adapter(targets=("experts.down_proj",))(c)
    ),
    "odd-rank-virtual": server(max_rank=16),
    "rank-pattern": adapter(rank_pattern=()),
    "first-part-missing": adapter(targets=QKV),
    "q-a-without-kv-a": adapter(targets=("q_a_proj", "kv_a_proj_with_mqa")),
    "unknown-modules": adapter(strays=()),
    "interleaved-gate-up": adapter(fused=True),
    "nemotron-up-proj": adapter(targets=("down_proj",)),
    "nemotron-up-proj-mamba": adapter(targets=("down_proj", "mamba.gate_proj", "mamba.x_proj")),
    "nemotron-embeddings": renamed_embedding,
    "float32-virtual": server(dtype="float16"),
    "torch-graph-rank": server(graph_batch=0),
    "torch-graph-verify": server(backend="triton"),
    "torch-stale-segments": server(backend="triton"),
    "verify-graph-tail": server(slots=3),
    "torch-pruned-logits": whole_prompts,
    "torch-merged-segments": lambda c: replace(c, steps=(Batch((Request(0, 257),)),)),
    "update-skips-experts": lambda c: replace(c, steps=c.batches),
    "update-wrapped-kv-b": lambda c: replace(c, steps=(Batch((Request(0),)),)),
    "int32-slot-offset": server(slots_before=4094),
}


@pytest.mark.parametrize("name", CONTROLS)
def test_the_control_passes(judge, pinned_case, name):
    outcome = judge.evaluate(CONTROLS[name](pinned_case(name)))
    assert (outcome.verdict, outcome.effective) == ("pass", True), outcome


def test_refusing_one_side_of_inklings_shared_experts_is_a_right_answer(judge, pinned_case):
    plain = adapter(
        targets=("shared.gate_proj", "shared.up_proj"), shared_outer=False, expert_format="numbered"
    )
    case = plain(pinned_case("one-sided-experts-inkling"))
    assert (judge.evaluate(case).verdict, may_be_refused(case)) == ("refused", True)


def test_stray_ids_do_not_overrun_what_the_suite_gives_the_naive_aligner(judge):
    case = AlignmentCase(
        "naive", slots=2, segments=(Segment(1, 5),), remote_routes=True, routes_past_end=True
    )
    assert {judge.evaluate(replace(case, seed=seed)).verdict for seed in range(8)} == {"pass"}


@pytest.mark.parametrize("name", ["peft-batched-experts", "first-part-missing", "unknown-modules"])
def test_strict_loading_turns_a_loss_into_a_refusal(judge, pinned_case, name):
    assert judge.evaluate(server(strict_loading=True)(pinned_case(name))).verdict == "refused"
