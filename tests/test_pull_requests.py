"""The `change` profile, run as a user would. With -x a finding ends the run, and with no time only the probe runs."""

import json
import re
from types import SimpleNamespace

import pytest
from changed_trees import git
from pull_requests import changed_release

UNTIL_IT_FAILS, PROBE_ONLY = ("-x", "--minutes=5"), ("--minutes=0.001",)
KERNEL, MANAGER = "kernels/ops/lora/dense/sgemm_lora_b.py", "srt/lora/lora_manager.py"


@pytest.fixture
def edited(pinned_release):
    """The file's text with lines of ours after the first line that has `anchor`, indented as that is."""

    def edit(file, anchor, *lines, deeper=""):
        text = (pinned_release.root / "sglang" / file).read_text()
        found = re.search(rf"^( *).*{re.escape(anchor)}.*\n", text, re.MULTILINE)
        added = "".join(f"{found[1]}{deeper}{line}\n" for line in lines)
        return {file: text[: found.end()] + added + text[found.end() :]}

    return edit


@pytest.fixture
def run(command, tmp_path):
    def with_words(*words):
        done, folder = command("run", *words), tmp_path / "conformance-report"
        report = json.loads((folder / "report.json").read_text())
        pages = [done.stdout, (folder / "summary.md").read_text(), (folder / "report.html").read_text()]
        failing = [f for f in report["findings"] if not f["allowed"] and f["same_fault_as"] is None]
        return SimpleNamespace(
            code=done.returncode, report=report, pages=pages, out=done.stdout, failing=failing
        )

    return with_words


@pytest.fixture
def pull_request(run):
    def ask(sources, *words):
        with changed_release(sources) as tree:
            return run(f"--sglang={tree}", "--base=1.0.1", *words)

    return ask


def test_a_wrong_shortcut_above_a_size_that_a_kernel_names(pull_request, edited):
    shortcut = edited(KERNEL, "scaling = tl.load(", "if seg_len > 700: return")
    done = pull_request(shortcut, *UNTIL_IT_FAILS, "-n0", "-k", "test_dense_layers")
    assert done.code == 1
    (finding,) = done.failing
    assert "prefill 701 tokens" in finding["description"][-1]
    assert done.report["change"] == {"statements": 2, "run": 2, "unreached": []}
    for page in done.pages:
        assert "prefill 701 tokens" in page
        assert "lora-conformance replay" in page
        assert f"changed statements that it ran: {KERNEL}:" in page


def test_a_wrong_new_switch_that_is_read_on_import(pull_request, edited):
    sources = edited(MANAGER, "scalings[weight_index] =", "if _IS_FAST:", "    scalings[weight_index] = 1.0")
    sources[MANAGER] += "\nimport os\n_IS_FAST = os.environ.get('SGLANG_FAST_SCALE') == '1'\n"
    done = pull_request(sources, *UNTIL_IT_FAILS, "-n0", "-k", "test_dense_layers")
    assert done.code == 1
    assert "switches=SGLANG_FAST_SCALE" in done.failing[0]["description"][1]


def test_a_branch_for_cuda_alone_is_unreached(run, edited):
    with changed_release({}) as tree:
        git(tree, "init", "-q")
        git(tree, "add", "-A")
        git(tree, "commit", "-qm", "the base")
        (tree / "sglang" / KERNEL).unlink()
        branch = edited(
            KERNEL, "BLOCK_N = ", "if torch.cuda.is_available():", "    BLOCK_N = 7", "    print('log')"
        )
        (tree / "sglang" / KERNEL).write_text(branch[KERNEL])
        words = (f"--sglang={tree}", "--base=HEAD", *PROBE_ONLY, "-k", "test_dense_layers")
        strict, lenient = run(*words, "-n2"), run(*words, "-n0", "--allow-unreached", "--annotations")
    assert (strict.code, lenient.code) == (125, 0)
    (unreached,) = strict.report["change"]["unreached"]
    assert unreached["file"] == KERNEL
    assert unreached["reason"].endswith("need a GPU")
    for page in (*strict.pages, *lenient.pages):
        assert "1 of 2 changed statements ran" in page
        assert "need a GPU" in page
    assert f"\n::warning file=sglang/{KERNEL},line={unreached['line']}," in lenient.out


def test_a_changed_model_with_no_twin_is_named(pull_request, edited):
    sources = edited("srt/models/interns2_mobius.py", "def get_hidden_dim", "return 1, 1", deeper="    ")
    done = pull_request(sources, *PROBE_ONLY, "-n0", "-k", "true_widths or fallback")
    assert done.code == 125
    for page in done.pages:
        assert "InternS2MobiusForConditionalGeneration has no twin" in page


def test_two_faults_are_two_regressions_and_each_has_its_function(pull_request, edited):
    harmless = edited(MANAGER, "active_lora_ids = set(", "unused = 0")
    dense = edited(KERNEL, "scaling = tl.load(", "scaling = scaling * 2")
    chunked = edited(
        "kernels/ops/lora/dense/chunked_sgmv_expand.py", "scaling = tl.load(", "scaling = -scaling"
    )
    properties = "test_dense_layers or first_tile or graph_padded or embeddings_and_the_lm_head_match"
    done = pull_request(harmless | dense | chunked, *PROBE_ONLY, "--annotations", "-k", properties)
    assert done.code == 1
    assert sum(not finding["allowed"] for finding in done.report["findings"]) > 2
    assert sorted(len(finding["suspects"]) for finding in done.failing) == [1, 1]
    assert ": 2 regressions," in done.out
    assert set(re.findall(r"^::error file=sglang/(\S+?),", done.out, re.MULTILINE)) == {*dense, *chunked}


def test_an_engines_processes_and_a_table_are_traced(pull_request, edited, pinned_release):
    sources = edited("srt/lora/lora_registry.py", "self._counters[lora_ref.lora_id] =", "unused = 0")
    sources |= edited("srt/managers/scheduler.py", "self.forward_ct += 1", "unused = 0")
    table = next((pinned_release.root / "sglang").rglob("lora_shrink,K=1024,R=64,*H200.json"))
    sources[str(table.relative_to(pinned_release.root / "sglang"))] = table.read_text().replace(
        '"num_warps": ', '"num_warps": 1', 1
    )
    done = pull_request(sources, *PROBE_ONLY, "--scale=15", "-k", "two_ranks_serve or tuned_for")
    assert done.report["change"] == {"statements": 3, "run": 3, "unreached": []}
    assert done.code == 0


def test_a_change_to_nothing_that_runs_imports_nothing(pull_request, edited):
    done = pull_request(edited(KERNEL, "BLOCK_N = ", "# A comment."), "-n0")
    assert (done.code, done.report["properties"]) == (0, [])
    assert done.report["change"] == {"statements": 0, "run": 0, "unreached": []}


def test_a_change_needs_a_base(one_line_error):
    code, line = one_line_error("run", "--profile=change", "--base=none")
    assert code == 2
    assert "needs a base" in line


def test_the_id_of_a_known_finding_selects_its_pinned_cases(run):
    done = run("--sglang=1.0.1", "--profile=smoke", "-n0", "-k", "rslora-ignored or batch-races-unload")
    assert done.code == 0
    assert {finding["known"] for finding in done.report["findings"]} == {
        "rslora-ignored",
        "batch-races-unload",
    }


def test_a_property_that_runs_no_case_is_no_pass_in_a_timed_run(run, tmp_path):
    (tmp_path / "test_own.py").write_text("def test_nothing(conforms):\n    pass\n")
    done = run("test_own.py", "--sglang=1.0.1", *PROBE_ONLY, "-n0")
    assert done.code == 125
    assert [entry["error"] for entry in done.report["properties"]] == ["no case was run"]


def test_a_nightly_run_lists_the_functions_that_it_never_entered(run):
    done = run("--sglang=1.0.1", "--profile=nightly", *PROBE_ONLY, "-n0", "-k", "triton_kernel_maps")
    never = {one["function"] for one in done.report["never_entered"]}
    assert {"LoRAMemoryPool.prepare_lora_batch", "Scheduler.load_lora_adapter"} <= never
    assert not {"_compute_moe_lora_info", "_compute_moe_lora_info_kernel", "Scheduler.run_batch"} & never
    for page in done.pages:
        assert "never entered" in page
