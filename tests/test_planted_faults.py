"""Whole runs on a copy of SGLang with faults put in. A file switches each fault on."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from msgspec.structs import replace

from lora_conformance.cases.types import (
    Adapter,
    Batch,
    Compilation,
    Layout,
    Model,
    Request,
    Server,
    ServingCase,
)
from lora_conformance.harness import evaluate, targets
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.workers import pool
from lora_conformance.models.family import MOE

IN_THE_LAYERS = """
def _plant(stock):
    import os, pathlib, signal, time

    def forward(self, *args, **kwargs):
        fault = pathlib.Path(__file__).with_name("fault").read_text()
        output, *rest = stock(self, *args, **kwargs)
        last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if fault == "segfault" and last_rank:
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang" and last_rank:
            time.sleep(600)
        if fault == "memory":
            raise MemoryError
        if fault == "input":
            args[0].zero_()
        if fault == "second token":
            output[1:2] += 1
        return (output, *rest)

    return forward


RowParallelLinearWithLoRA.forward = _plant(RowParallelLinearWithLoRA.forward)
"""
BEFORE_THE_ALIGNER = """
def _plant(stock):
    import pathlib

    def align(routes, info):
        fault = pathlib.Path(__file__).with_name("fault").read_text()
        if fault == "long segment":
            info.seg_indptr = torch.cat([info.seg_indptr[:-1], info.seg_indptr[-1:] + 1])
        if fault == "few slots":
            info.req_to_lora = info.req_to_lora[:-1]
        if fault == "int64":
            info.seg_indptr = info.seg_indptr.long()
        return stock(routes, info)

    return align


_compute_lora_alignment = _plant(_compute_lora_alignment)
"""
O_PROJ = ServingCase(
    "layers",
    Model(heads=2),
    Layout(2),
    adapters=(Adapter(targets=("o_proj",)),),
    steps=(Batch((Request(0, 2),)),),
)


@pytest.fixture(scope="module")
def tree(copy_sglang, tmp_path_factory):
    additions = {"srt/lora/layers.py": IN_THE_LAYERS, "srt/lora/lora_moe_runners.py": BEFORE_THE_ALIGNER}
    return copy_sglang(tmp_path_factory.mktemp("a tree"), additions)


@pytest.fixture(scope="module")
def plant(tree):
    return (tree / "sglang/srt/lora/fault").write_text


@pytest.fixture(scope="module")
def planted_judge(tree):
    with evaluator(targets.resolve(str(tree))) as made:
        yield made


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("segfault", "crash", "rank 1: the process died of SIGSEGV in forward"),
        ("hang", "hang", "rank 1: the process made no progress in forward"),
        ("input", "wrong-state", "o_proj wrote to its input"),
        ("second token", "wrong-value", "token 1 (adapter a)"),
    ],
)
def test_a_fault_is_a_finding_and_the_next_case_runs(planted_judge, plant, monkeypatch, fault, kind, words):
    monkeypatch.setattr(pool, "_DEADLOCK", 1.0)
    plant(fault)
    (found,) = planted_judge.confirmed(O_PROJ).failures
    assert found.kind == kind, found.message
    assert words in found.message
    plant("")
    assert planted_judge.evaluate(O_PROJ).verdict == "pass"


def test_running_out_of_memory_is_an_error(planted_judge, plant):
    plant("memory")
    assert planted_judge.evaluate(O_PROJ).verdict == "error"


def test_a_worker_is_replaced_after_so_many_cases(planted_judge, plant, monkeypatch):
    def children():
        return {process.pid for process in psutil.Process().children(recursive=True)}

    plant("")
    assert planted_judge.evaluate(O_PROJ).verdict == "pass"
    before = children()
    monkeypatch.setattr(pool, "_CASES_IN_A_LIFE", 1)
    planted_judge.evaluate(O_PROJ)
    monkeypatch.undo()
    assert planted_judge.evaluate(O_PROJ).verdict == "pass"
    assert len(children() - before) == O_PROJ.layout.tp


def test_logprobs_name_the_first_layer_that_diverges(planted_judge, plant):
    server = replace(O_PROJ.server, dtype="float32")
    case = replace(
        O_PROJ,
        check="logprobs",
        tier="real",
        server=server,
        steps=(Batch((Request(0, 2),), scores_prompt=True),),
    )
    plant("")
    assert planted_judge.evaluate(case).drift.largest < 1e-4
    plant("second token")
    assert "layer 0 is the first that diverges" in planted_judge.evaluate(case).failures[0].message


def test_a_run_finds_shrinks_saves_and_replays_a_fault(tree, plant, command, tmp_path):
    plant("second token")
    done = command(
        "run", "--sglang", tree, "-k", "test_dense_layers", "-x", "--no-pinned", "--junitxml=junit.xml"
    )
    assert done.returncode == 1, done.stdout
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert report["format"] == 1
    assert report["target"]["version"] is None
    assert "pinned-memory" in report["stand_ins"]
    (finding,) = [finding for finding in report["findings"] if not finding["known"]]
    case = json.loads((tmp_path / "conformance-report" / finding["case"]).read_text())["case"]
    assert sum(request["tokens"] for step in case["steps"] for request in step["requests"]) == 2
    assert "<failure" in (tmp_path / "junit.xml").read_text()
    assert f"replay conformance-report/{finding['case']} --sglang '{tree}'" in done.stdout
    assert command("replay", f"conformance-report/{finding['case']}", "--sglang", tree).returncode == 1


def test_ctrl_c_keeps_the_findings_and_leaves_no_process(tree, plant, tmp_path):
    plant("second token")
    words = ["run", "--sglang", tree, "-k", "sharded_dense", "-n1", "--scale=100"]
    run = subprocess.Popen(
        [sys.executable, "-m", "lora_conformance.cli.main", *words], cwd=tmp_path, start_new_session=True
    )
    while not any(b"regression" in path.read_bytes() for path in tmp_path.glob("*/running-*/*.result")):
        assert run.poll() is None
        time.sleep(0.2)
    assert list(tmp_path.glob("*/running-*/case-of-worker-0.json"))
    family = psutil.Process(run.pid).children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    assert run.wait() == 130
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert report["interrupted"] is True
    assert "wrong-value" in {f["kind"] for f in report["findings"]}
    assert [
        process for process in psutil.wait_procs(family, timeout=5)[1] if process.status() != "zombie"
    ] == []


def test_the_compile_check_rejects_what_only_the_interpreter_accepts(copy_sglang, tmp_path):
    branch_changes_a_type = """
@triton.jit
def _planted(out, flag):
    value = tl.zeros([4], tl.float32)
    if flag > 0:
        value = tl.zeros([4], tl.int32)
    tl.store(out + tl.arange(0, 4), value.to(tl.float32))


def _launching(stock):
    return lambda *args, **kwargs: (_planted[(1,)](torch.zeros(4), 2), stock(*args, **kwargs))[1]


RowParallelLinearWithLoRA.forward = _launching(RowParallelLinearWithLoRA.forward)
"""
    additions = {
        "srt/lora/layers.py": "\nimport triton\nimport triton.language as tl\n" + branch_changes_a_type
    }
    with evaluator(targets.resolve(str(copy_sglang(tmp_path, additions)))) as judge:
        assert (
            judge.evaluate(replace(O_PROJ, compilation=Compilation("_sgemm_lora_a_kernel"))).verdict == "pass"
        )
        (found,) = judge.evaluate(replace(O_PROJ, compilation=Compilation("_planted"))).failures
    assert found.key == ("does-not-compile", "_planted")


def test_a_mended_fault_is_reported_as_fixed(copy_sglang, command, tmp_path):
    minus_one_past_the_segments = """
def _mended(stock):
    def compute(num_tokens, seg_indptr, lora_ranks, weight_indices, enabled, mapping, **options):
        if mapping is None:
            mapping = torch.empty(num_tokens, dtype=torch.int32)
        mapping.fill_(-1)
        enabled, _ = stock(int(seg_indptr[-1]), seg_indptr, lora_ranks, weight_indices, enabled, mapping, **options)
        return enabled, mapping[:num_tokens]

    compute.__wrapped__ = stock
    return compute


_compute_moe_lora_info = _mended(_compute_moe_lora_info)
"""
    tree = copy_sglang(tmp_path / "tree", {"srt/lora/backend/base_backend.py": minus_one_past_the_segments})
    done = command("run", "--sglang", tree, "-k", "mapping", "--scale=0.2", "-n0")
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert (done.returncode, report["fixed"]) == (0, ["foreign-token-sentinel"]), done.stdout
    assert [entry["verdict"] for entry in report["properties"] if entry["name"].startswith("mapping")] == [
        "pass"
    ] * 2


@pytest.mark.parametrize(
    ("fault", "key"),
    [
        ("long segment", ("out-of-bounds", "the aligner: token_mask")),
        ("few slots", ("out-of-bounds", "the aligner: req_to_lora")),
        ("int64", ("wrong-value", "experts.gate_up_proj")),
    ],
)
def test_the_aligners_stand_in_forgives_no_more_than_the_kernel(planted_judge, plant, fault, key):
    case = ServingCase(
        "moe-kernels",
        Model("qwen3_moe", (MOE,), experts=2, top_k=1),
        adapters=(Adapter(targets=("experts.gate_proj", "experts.up_proj", "experts.down_proj")),),
        steps=(Batch((Request(0, 9),)),),
    )
    plant(fault)
    assert planted_judge.evaluate(case).failures[0].key == key
    plant("")
    assert planted_judge.evaluate(case).verdict == "pass"


@pytest.mark.parametrize("policy", ["lru", "fifo"])
def test_a_pool_that_evicts_by_the_other_policy_is_a_finding(judge, policy):
    steps = tuple(Batch((Request(index),)) for index in (0, 1, 0, 2))
    case = ServingCase(
        "layers", server=Server(slots=3, eviction=policy), adapters=O_PROJ.adapters * 3, steps=steps
    )
    seen = judge.observe(case)
    other = replace(case, server=Server(slots=3, eviction="fifo" if policy == "lru" else "lru"))
    assert evaluate.judge(case, seen).verdict == "pass"
    assert [found.signature for found in evaluate.judge(other, seen).failures] == ["eviction order"]
