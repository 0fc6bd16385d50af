"""Quantized base weights, and the bound of an engine in half precision."""

import dataclasses
import re

import pytest
from msgspec.structs import replace

from lora_conformance.cases import events
from lora_conformance.cases.types import (
    Adapter,
    Batch,
    EngineCase,
    Generate,
    Model,
    Prompt,
    Server,
    ServingCase,
)
from lora_conformance.harness import evaluate
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.workers.messages import Hello
from lora_conformance.models.family import MOE
from lora_conformance.strategies.hardware import TUNED

# Runs in each worker. The wrapper then gives the experts each other's scales.
SWAPS_SCALES = """
from sglang.srt.lora.layers import FusedMoEWithLoRA

stock = FusedMoEWithLoRA.__init__


def init(self, *args, **kwargs):
    stock(self, *args, **kwargs)
    self._quant_info.w2_scale = self._quant_info.w2_scale.flip(0)


FusedMoEWithLoRA.__init__ = init
"""
EXPERTS = Adapter(targets=("experts.gate_proj", "experts.up_proj", "experts.down_proj"))


def test_a_wrong_scale_of_the_base_weights_shows(pinned_release, judge, tmp_path):
    model = Model("qwen3_moe", (MOE,), 256, head_size=128, experts=2, top_k=2, expert_inner=256)
    cases = [
        ServingCase("layers", replace(model, packing=packing), adapters=(EXPERTS,), steps=(Batch(),))
        for packing in ("fp8", "wna16")
    ]
    assert [(one.verdict, one.effective) for one in map(judge.evaluate, cases)] == [("pass", True)] * 2
    (tmp_path / "fault.py").write_text(SWAPS_SCALES)
    with evaluator(pinned_release, hello=Hello(prelude=(str(tmp_path / "fault.py"),))) as faulty:
        assert [faulty.evaluate(case).failures[0].kind for case in cases] == ["wrong-value"] * 2


def test_the_base_models_own_rounding_narrows_the_bound(judge):
    adapter = Adapter(2, 4.0, ("q_proj", "k_proj", "v_proj", "o_proj"))
    case = EngineCase(
        model=Model(hidden=64, heads=2, kv_heads=2, head_size=64),
        server=Server("bfloat16", "torch_native", max_rank=2),
        adapters=(adapter,),
        steps=(Generate((Prompt(0, 9),), 2, scores_prompt=True),),
        tier="real",
    )
    outcome = judge.evaluate(case)
    assert outcome.verdict == "pass"
    assert outcome.effective is True
    seen = judge.observe(case)
    (reply,) = seen.calls[0].replies
    drifted = dataclasses.replace(
        reply, output_logprobs=tuple(value + 0.2 for value in reply.output_logprobs)
    )
    seen.calls[0].replies = [drifted]
    assert evaluate.judge(case, seen).verdict == "pass"
    seen.base_share_of_bound = judge.evaluate(events.base_alone(case)).share_of_bound
    assert evaluate.judge(case, seen).verdict == "finding"


def test_every_table_of_tiles_is_drawn(pinned_release):
    tables = pinned_release.root.glob("sglang/srt/layers/moe/moe_runner/triton_utils/configs/triton_*/*.json")
    found = (re.fullmatch(r"E=(\d+),N=(\d+),device_name=([^,]+?)(_down)?", path.stem) for path in tables)
    listed = {(card.replace(" ", "_"), *shape) for card, shapes in TUNED.items() for shape in shapes}
    assert {(one[3], int(one[1]), int(one[2])) for one in found if one} == listed


@pytest.mark.parametrize("name", ["int32-expert-offset", "int32-token-offset", "piecewise-capture"])
def test_a_case_that_needs_a_gpu_is_absent_on_a_cpu(judge, pinned_case, name):
    outcome = judge.evaluate(pinned_case(name))
    assert outcome.verdict == "absent"
    assert "--device cuda" in outcome.reason
