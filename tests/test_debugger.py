"""`replay --debug`, with pdb's commands on its standard input."""

import subprocess
import sys

import pytest

from lora_conformance.cases import files
from lora_conformance.cases.types import Adapter, Batch, Layout, Model, ServingCase

IN_A_LAYER = """
@triton.jit
def _stopping_kernel(rows):
    doubled = 2 * triton.language.program_id(0) + rows
    breakpoint()
    return


def _stopping(stock):
    def forward(self, x, *args, **kwargs):
        print("a print in SGLang")
        breakpoint()
        _stopping_kernel[(1,)](41)
        return stock(self, x, *args, **kwargs)

    return forward


RowParallelLinearWithLoRA.forward = _stopping(RowParallelLinearWithLoRA.forward)
"""
ON_TWO_RANKS = ServingCase(
    "layers", Model(heads=2), Layout(2), adapters=(Adapter(targets=("o_proj",)),), steps=(Batch(),)
)


@pytest.fixture
def debug(tmp_path):
    def run(case, tree, typed, *words):
        (tmp_path / "case.json").write_bytes(files.dumps(case))
        program = [sys.executable, "-m", "lora_conformance.cli.main", "replay", "case.json", "--debug"]
        return subprocess.run(
            [*program, "--sglang", tree, *words], cwd=tmp_path, input=typed, capture_output=True, text=True
        )

    return run


def test_pdb_stops_on_the_chosen_rank_and_inside_a_kernel(debug, copy_sglang, tmp_path):
    tree = copy_sglang(tmp_path / "tree", {"srt/lora/layers.py": "import triton\n" + IN_A_LAYER})
    typed = "p ('on rank', torch.distributed.get_rank())\nc\np ('in the kernel', str(doubled))\nc\n"
    done = debug(ON_TWO_RANKS, tree, typed, "--rank", "1")
    assert done.returncode == 0, done.stdout + done.stderr
    for shown in ("a print in SGLang", "('on rank', 1)", "('in the kernel', '[41]')"):
        assert shown in done.stdout


def test_a_crash_in_the_scheduler_goes_post_mortem(debug, pinned_case):
    done = debug(pinned_case("batch-races-unload"), "1.0.1", "p ('in', type(self).__name__)\nc\n")
    assert done.returncode == 1
    assert "('in', 'LoRAMemoryPool')" in done.stdout, done.stdout + done.stderr
    assert "known as batch-races-unload" in done.stdout


def test_a_rank_that_the_case_lacks_is_refused(one_line_error, tmp_path):
    (tmp_path / "case.json").write_bytes(files.dumps(ON_TWO_RANKS))
    code, line = one_line_error("replay", "case.json", "--sglang", "1.0.1", "--debug", "--rank", "2")
    assert code == 2
    assert "0, 1" in line


def test_a_finding_keeps_sglangs_warning(judge, pinned_case):
    (found,) = judge.evaluate(pinned_case("unknown-modules")).failures
    assert any("gate" in warning for warning in found.warnings)
