"""The corrections and the speed-up of Triton's interpreter."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest

from lora_conformance.strategies import drawing, kernels, layers, serving

CLAIMS = [
    "bfloat16_agrees_with_torch",
    "bfloat16_converts_as_torch_does",
    "a_scalar_comparison_masks_a_block",
    "a_loop_runs_to_a_loaded_bound_with_a_tensor_index",
    "a_launch_through_heuristics_is_watched",
    "a_descriptor_loads_past_an_assertion",
    "fp8_rounds_to_nearest_even_and_saturates",
    "an_overrun_is_caught",
    "a_masked_overrun_is_not",
    "programs_that_cannot_tell_their_order_do_not_race",
    "programs_that_can_do",
    "a_race_names_both_accesses",
    "only_a_release_and_an_acquire_order_programs",
]


@pytest.fixture(scope="module", params=["stock", "accelerated"])
def verdicts(request):
    script = Path(__file__).with_name("interpreted_kernels.py")
    done = subprocess.run(
        [sys.executable, script, request.param, *CLAIMS],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("claim", CLAIMS)
def test_in_a_process_that_interprets(verdicts, claim):
    assert verdicts[claim] == "holds", verdicts[claim]


@pytest.mark.parametrize(
    "strategy",
    [
        kernels.moe_kernel_cases(virtual=False),
        kernels.moe_kernel_cases(virtual=True),
        layers.layer_cases(serving.anywhere, ["triton", "csgmv", "triton_v2"]),
    ],
    ids=["classic", "virtual", "layers"],
)
def test_the_speed_up_changes_no_bit(judge, strategy):
    drawer = drawing.Drawer("speed-up", 0)
    test = drawing.settings()(hypothesis.given(strategy)(lambda case: drawer.offer(case)))
    (cases,) = drawer.rounds(lambda: hypothesis.seed(drawer.seed)(test)(), 10)
    assert judge.environment()["interpreter"] == "accelerated"
    compared = 0
    for case in cases:
        fast, stock = judge.observe(case), judge.observe(case, fresh=True)
        assert (fast.launches, fast.tensors.keys()) == (stock.launches, stock.tensors.keys())
        assert (fast.stop and dataclasses.replace(fast.stop, trace="")) == (
            stock.stop and dataclasses.replace(stock.stop, trace="")
        )
        for spot, tensor in fast.tensors.items():
            np.testing.assert_array_equal(tensor.view(np.uint32), stock.tensors[spot].view(np.uint32))
            compared += 1
    assert compared >= len(cases)


def test_the_speed_up_steps_aside_on_an_unknown_triton():
    script = (
        "import triton; triton.__version__ = '9.0.0'\n"
        "from lora_conformance.kernels import runner\n"
        "print(runner.prepare('cpu', stock=False)['interpreter'])"
    )
    assert (
        subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True).stdout
        == "stock\n"
    )
