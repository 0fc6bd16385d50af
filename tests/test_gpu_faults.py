"""Faults that do no harm on a CPU are findings there all the same. One copy of SGLang has them all."""

import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from pull_requests import changed_release

from lora_conformance.cases.controls import without
from lora_conformance.cases.observations import Locus
from lora_conformance.cases.types import (
    Adapter,
    Batch,
    ImportsCase,
    Layout,
    Model,
    Request,
    Server,
    ServingCase,
)
from lora_conformance.harness import known, targets
from lora_conformance.harness.evaluate import evaluator
from lora_conformance.harness.failures import Outcome
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.search.verdicts import Verdicts
from lora_conformance.models.family import MOE

LOADER = "srt/lora/lora_overlap_loader.py"
# A file, a piece of it, and what takes its place.
EDITS = [
    (
        "kernels/ops/lora/moe/virtual_experts.py",
        'tl.atomic_add(c_ptrs, accumulator, mask=c_mask, sem="relaxed")',
        "tl.store(c_ptrs, tl.load(c_ptrs, mask=c_mask) + accumulator, mask=c_mask)",
    ),
    ("kernels/ops/lora/moe/fused_moe_lora_kernel.py", "moe_enabled == 0", "moe_enabled == 7"),
    (
        "kernels/ops/lora/dense/sgemm_lora_a.py",
        "BLOCK_S = 16",
        "BLOCK_S = 16 + 0 * batch_info.seg_lens[0].item()",
    ),
    ("srt/lora/workspace.py", "current.wait_event(done)", "pass"),
    (
        "srt/lora/layers.py",
        "import torch\n",
        "import torch\nif False:\n    from sglang.srt.utils.common import gone\n",
    ),
    ("srt/lora/marlin_lora_temp/moe_runner.py", "ops.moe.moe_wna16_marlin ", "ops.moe.moved "),
    (
        "srt/lora/mem_pool.py",
        "for uid in ordered_uids:\n            if",
        "for uid in cur_uids:\n            if",
    ),
    # This mends one fault of the loader, and the next edit puts another in.
    (
        LOADER,
        "        with self.load",
        "        self.load_stream.wait_stream(torch.cuda.current_stream())\n        with self.load",
    ),
    (
        LOADER,
        "event.record(self.load_stream)",
        "event.record(self.load_stream) if len(self.lora_manager.loras) < 3 else None",
    ),
]
SPLIT_K = ServingCase(
    "moe-kernels",
    Model("qwen3_moe", (MOE,), experts=2, top_k=1, expert_inner=2048),
    server=Server(virtual_experts=True, bare=True, max_rank=16),
    adapters=(Adapter(16, 16.0, ("experts.down_proj",)),),
    steps=(Batch((Request(0, 4),)),),
)
IN_A_GRAPH = ServingCase(
    "layers",
    server=Server(graph_batch=2),
    adapters=(Adapter(targets=("o_proj",)),),
    steps=(Batch((Request(0), Request(None)), "decode"),),
)
ON_TWO_STREAMS = replace(IN_A_GRAPH, server=Server("bfloat16", "triton_v2", max_rank=8, graph_batch=2))


def edited_sources(root):
    sources = {}
    for file, old, new in EDITS:
        text = sources.get(file) or (root / "sglang" / file).read_text()
        assert old in text, file
        sources[file] = text.replace(old, new, 1)
    return sources


@pytest.fixture(scope="module")
def planted(pinned_release):
    with (
        changed_release(edited_sources(pinned_release.root)) as tree,
        evaluator(targets.resolve(str(tree))) as made,
    ):
        yield made


def test_a_load_and_a_store_in_place_of_an_atomic_race(planted, judge):
    (found,) = planted.confirmed(SPLIT_K).failures
    assert found.key == ("race", "_moe_lora_shrink_splitk_kernel: c_ptr")
    assert judge.evaluate(SPLIT_K).verdict == "pass"


def test_a_stream_that_is_not_joined_races(planted, judge):
    eager = without(ON_TWO_STREAMS, "graph")
    (found,) = planted.confirmed(eager).failures
    assert found.key == ("race", "read after write, with a stream made in LoraWorkspace.side_stream")
    assert "matmul writes a tensor of shape [2, 16] at runner.py:" in found.message
    assert "_per_row_lora_b_kernel reads bridge_ptr at lora_b.py:" in found.message
    assert "streams" in judge.evaluate(eager).stand_ins
    assert judge.evaluate(eager).verdict == "pass"


def test_a_stream_that_is_not_joined_fails_a_capture(planted, judge):
    assert ("crash", "graph capture") in [found.key for found in planted.confirmed(ON_TWO_STREAMS).failures]
    assert judge.evaluate(ON_TWO_STREAMS).verdict == "pass"


def test_a_read_by_the_host_fails_a_capture_and_nothing_else(planted, judge):
    (found,) = planted.confirmed(IN_A_GRAPH).failures
    assert found.key == ("crash", "graph capture in sgemm_lora_a_fwd")
    assert "forbids a read by the host, by item" in found.message
    assert planted.evaluate(without(IN_A_GRAPH, "graph")).verdict == "pass"
    assert judge.evaluate(IN_A_GRAPH).verdict == "pass"


def test_the_stand_in_for_a_capture_forbids_what_cuda_does():
    script = Path(__file__).with_name("capture_rules.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "control", "choices"),
    [
        (
            "overlap-load-splits-ranks",
            "copies-end-apart",
            "3 tokens of step-0-prompt-0, and rank 1 schedules nothing",
        ),
        ("drainer-splits-ranks", "drains-by-two-clocks", "of step-2-prompt-0, and rank 1 schedules a decode"),
    ],
)
def test_ranks_that_schedule_apart_are_told_with_their_choices(judge, pinned_case, name, control, choices):
    (found,) = judge.evaluate(pinned_case(name)).failures
    assert found.key == ("hang", "ranks disagree")
    assert choices in found.message
    assert not any(one.is_stop for one in judge.evaluate(without(pinned_case(name), control)).failures)


@pytest.mark.parametrize(("rival", "order"), [("unload", "write after write"), ("batch", "write after read")])
def test_a_wait_mends_the_race_of_a_copy(planted, judge, pinned_case, rival, order):
    case = pinned_case(f"overlap-load-races-{rival}")
    assert judge.evaluate(case).failures[0].signature.startswith(order)
    assert planted.evaluate(case).verdict == "pass"


def test_an_adapter_that_is_served_before_its_copy_has_ended_races(planted, pinned_case):
    case = pinned_case("overlap-load-races-unload")
    three = replace(case, adapters=case.adapters[:1] * 3, engine=replace(case.engine, host_slots=3))
    signatures = [found.signature for found in planted.evaluate(three).failures]
    assert "read after write, with a stream made in LoRAOverlapLoader.__init__" in signatures


def test_a_known_race_is_no_regression_where_a_harmless_change_shows_it(judge, pinned_case):
    case, record = pinned_case("overlap-load-races-unload"), known.load()
    verdicts = Verdicts(KnownOnTarget(record, judge), KnownOnTarget(record, judge))
    # The base gives the adapter another slot, say, and passes.
    verdicts.base.outcome = lambda one: Outcome() if one == variant else judge.evaluate(one)
    outcome = judge.evaluate(variant := replace(case, seed=1))
    (race,) = outcome.failures
    other = replace(race, locus=Locus(aspect="read after write"))
    assert verdicts.diagnose(variant, race, outcome).standing == "inherited"
    assert verdicts.diagnose(variant, other, outcome).standing == "regression"


def test_ranks_go_through_a_set_in_different_orders(planted):
    case = ServingCase(
        "layers",
        Model(heads=2),
        Layout(2),
        adapters=IN_A_GRAPH.adapters * 2,
        server=Server(slots=3),
        steps=(Batch((Request(0), Request(1))),),
    )
    alike = replace(case, server=replace(case.server, same_set_order=True))
    differing, agreeing = (planted.observe(one).states for one in (case, alike))
    assert differing[0, 0].slots != differing[1, 0].slots
    assert agreeing[0, 0].slots == agreeing[1, 0].slots


def test_imports_that_never_run_on_a_cpu_are_resolved(planted):
    assert [found.key for found in planted.evaluate(ImportsCase()).failures] == [
        ("broken-import", "sglang.srt.utils.common.gone"),
        ("broken-import", "sglang.kernels.ops.moe.moved"),
    ]


def test_a_tree_with_no_import_to_resolve_is_no_pass(tmp_path):
    (tmp_path / "sglang").mkdir()
    script = (
        "import pathlib, types\n"
        "from lora_conformance.kernels.checks import imports\n"
        "imports.run(None, types.SimpleNamespace(root=pathlib.Path.cwd()), None)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "SetUpError: there is no import" in done.stderr


def test_the_aligner_leaves_a_disabled_slot_unwritten(planted, judge):
    case = replace(
        SPLIT_K, server=Server(bare=True, max_rank=16), model=replace(SPLIT_K.model, expert_inner=16)
    )
    assert [found.kind for found in planted.evaluate(case).failures] == ["out-of-bounds"]
    assert judge.evaluate(case).verdict == "pass"
