"""A case is either small enough to run, or is turned down before anything is built."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import find
from msgspec.structs import replace

from lora_conformance.cases import adapter_files, files, limits
from lora_conformance.cases.types import (
    Adapter,
    AlignmentCase,
    Batch,
    Engine,
    EngineCase,
    EveryRoute,
    Layer,
    Layout,
    MappingCase,
    MappingStep,
    Model,
    Request,
    Segment,
    Server,
    ServingCase,
)
from lora_conformance.models.family import MOE
from lora_conformance.strategies.kernels import production_cases

MILLION = 1 << 20
DENSE = ServingCase("layers", adapters=(Adapter(targets=("o_proj",)),), steps=(Batch(),))
EXPERTS = ServingCase(
    "layers",
    Model("qwen3_moe", (MOE,), experts=2, top_k=1),
    adapters=(Adapter(targets=("experts.gate_proj", "experts.up_proj", "experts.down_proj")),),
    steps=(Batch(),),
)
TOO_LARGE = {
    "positions": MappingCase(steps=(MappingStep((Segment(0, MILLION),) * 100),)),
    "steps": MappingCase(steps=(MappingStep(),) * 1000, buffer=MILLION),
    "tokens times experts": AlignmentCase("torch", experts=1 << 14, segments=(Segment(0, 1 << 14),)),
    "slots": AlignmentCase("naive", slots=MILLION),
    "pool values": replace(DENSE, model=Model(hidden=1 << 14), server=Server(slots=1024, max_rank=1024)),
    "activation values": replace(DENSE, model=Model(hidden=1 << 14), steps=(Batch((Request(0, 1 << 16),)),)),
    "kernel tiles": replace(DENSE, steps=(Batch((Request(0, 1 << 15), *[Request()] * 1000)),)),
    "requests in its decode graph": replace(DENSE, server=Server(graph_batch=MILLION)),
    "matrices": replace(EXPERTS, model=replace(EXPERTS.model, experts=100_000)),
    "base weights": replace(DENSE, model=Model(hidden=8192, inner=8192)),
    "layers": replace(
        DENSE, check="sizing", model=Model(layers=(Layer(),) * 512, heads=16), layout=Layout(16), steps=()
    ),
    "calls to every route": EngineCase(
        adapters=DENSE.adapters, engine=Engine(http_workers=1), steps=(EveryRoute(),) * 17
    ),
    "scale": replace(DENSE, adapters=(Adapter(alpha=1e-30, targets=("o_proj",)),)),
}


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (120,) * 2)


def replay_under_a_cap(case, folder):
    (folder / "case.json").write_bytes(files.dumps(case))
    program = [sys.executable, "-m", "lora_conformance.cli.main", "replay", "case.json", "--sglang=1.0.1"]
    return subprocess.run(program, cwd=folder, preexec_fn=capped, capture_output=True, text=True)


@pytest.mark.parametrize("what", TOO_LARGE)
def test_a_case_past_a_limit_gets_one_line_that_names_it(tmp_path, what):
    done = replay_under_a_cap(TOO_LARGE[what], tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2, line
    assert what in line
    assert "limit" in line
    assert files.load(tmp_path / "case.json") == TOO_LARGE[what]


def test_the_longest_mapping_case_runs_under_the_cap(tmp_path):
    case = MappingCase(steps=(MappingStep((Segment(0, MILLION),) * 2),))
    assert limits.excess(replace(case, buffer=MILLION, steps=(*case.steps, MappingStep())))
    assert replay_under_a_cap(case, tmp_path).returncode == 0


def test_a_strategy_that_draws_too_large_a_case_gets_an_error(judge):
    outcome = judge.evaluate(TOO_LARGE["positions"])
    assert outcome.verdict == "error"
    assert "the limit is" in outcome.reason


@pytest.mark.parametrize("name", ["Kimi-K2.5", "Qwen3.5-35B-A3B"])
def test_the_production_cases_are_within_a_gpus_limits(name):
    case = find(production_cases(name, virtual=True), lambda _: True)
    assert limits.excess(case, "cuda") is None


def test_the_docs_state_every_limit():
    manual = (Path(__file__).parents[1] / "docs/formats.md").read_text()
    scored = replace(DENSE, check="logprobs")
    for case in (scored, MappingCase(), AlignmentCase(), EngineCase()):
        for size in case.kind.sizes(case, "cpu"):
            assert re.search(rf"(?i){re.escape(size.what)} \| {size.limit:,} \|", manual), size


def test_the_example_in_the_docs_passes(judge, tmp_path):
    manual = (Path(__file__).parents[1] / "docs/formats.md").read_text()
    example = json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1])
    (tmp_path / "case.json").write_text(json.dumps(example))
    outcome = judge.evaluate(files.load(tmp_path / "case.json"))
    assert outcome.verdict == "pass"
    assert outcome.effective is True


@pytest.mark.parametrize("alpha", [1e-6, 1 / 256, 0.7, 4096])
@pytest.mark.parametrize(
    "case",
    [DENSE, EXPERTS, replace(EXPERTS, check="slicing", steps=())],
    ids=["dense", "experts", "slices of experts"],
)
def test_a_far_off_scale_is_no_false_alarm(judge, case, alpha):
    outcome = judge.evaluate(replace(case, adapters=(replace(case.adapters[0], alpha=alpha),)))
    assert outcome.verdict == "pass", outcome
    assert outcome.effective is True


def test_what_is_stored_for_a_tiny_scale_fits_float16_and_has_the_same_product():
    case = replace(DENSE, adapters=(Adapter(alpha=1e-6, targets=("o_proj",)),))
    (a, b), (stored_a, stored_b) = (adapter_files.adapter_tensors(case, 0, flag).values() for flag in (0, 1))
    assert np.abs(b).max() > np.finfo(np.float16).max >= np.abs(stored_b).max()
    np.testing.assert_array_equal(stored_b @ stored_a, b @ a)
