"""`check` from end to end, with adapters that PEFT itself saves."""

import codecs
import json

import peft
import pytest
import torch
import transformers
from reports_of_check import report_in, statuses_in
from safetensors.torch import load_file, save_file

from lora_conformance.cases import files, launches, shapes
from lora_conformance.harness import known
from lora_conformance.harness.deployments import pasted
from lora_conformance.harness.exports import exporting
from lora_conformance.models.registry import hf_config

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
QUICK = ("--", "--lora-backend", "triton")


@pytest.fixture
def saved_by_peft(tmp_path):
    sizes = {"hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 24, "vocab_size": 100}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4}
    config = transformers.Qwen3MoeConfig(
        **sizes, **counts, num_experts_per_tok=2, architectures=["Qwen3MoeForCausalLM"]
    )
    config.save_pretrained(tmp_path / "a model")

    def save(name, safetensors=True, **settings):
        model = peft.get_peft_model(
            transformers.Qwen3MoeForCausalLM(config), peft.LoraConfig(r=4, lora_alpha=8, **settings)
        )
        model.save_pretrained(tmp_path / name, safe_serialization=safetensors)
        return "--adapter", name

    return save


def test_the_pasted_command_is_enough(saved_by_peft, command, tmp_path):
    saved_by_peft("plain", target_modules=ATTENTION)
    saved_by_peft("as bin", False, target_modules=["o_proj"])
    pasted = "python3 -m sglang.launch_server --model-path 'a model' --tp 2 --ep 2 --port 30000 \\\n"
    done = command("check", "--", f"{pasted} --lora-paths a=plain 'b=as bin' --tokenizer-worker-num 2")
    last = done.stdout.splitlines()[-1]
    assert (done.returncode, last[:4]) == (0, "PASS"), done.stdout + done.stderr
    assert last.endswith("not tested: CUDA graphs, --tokenizer-worker-num")
    summary = report_in(tmp_path)["check"]
    assert (summary["flags"]["ignored"], summary["warnings"][0]["known"]) == (["--port"], "tokenizer-workers")
    assert statuses_in(tmp_path) == {"plain": {"applied": 24}, "as bin": {"applied": 6}}


def test_lost_experts_and_a_wrong_scale_are_named_and_replay(saved_by_peft, check, judge, tmp_path):
    experts = saved_by_peft("experts", target_modules=[*ATTENTION, "gate_proj", "up_proj", "down_proj"])
    scaled = saved_by_peft("rs", target_modules=ATTENTION, use_rslora=True)
    code, shown = check("--model", "a model", *experts, *scaled, *QUICK)
    findings = report_in(tmp_path)["findings"]
    assert (code, {finding["known"] for finding in findings}) == (
        1,
        {"peft-batched-experts", "rslora-ignored"},
    ), shown
    assert statuses_in(tmp_path) == {"experts": {"applied": 24, "dropped": 12}, "rs": {"applied wrongly": 24}}
    assert judge.evaluate(files.load(tmp_path / "conformance-report" / findings[0]["case"])).failures


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("--enable-lora-overlap-loading --max-loaded-loras 8", "overlap-load-splits-ranks"),
        ("--lora-drain-wait-threshold 2", "drainer-splits-ranks"),
    ],
)
def test_a_launch_whose_ranks_would_disagree_fails(saved_by_peft, check, flags, fault):
    launch = ("--model", "a model", *saved_by_peft("a", target_modules=["o_proj"]), *QUICK, *flags.split())
    code, shown = check(*launch, "--tp", "2")
    assert code == 1, shown
    assert f"known as {fault}" in shown
    assert "this has passed:" in shown
    assert check(*launch)[0] == 0


def test_peft_says_what_an_anchored_pattern_means(saved_by_peft, check):
    pattern = {"^model.layers.2.self_attn.o_proj": 64}
    code, shown = check(
        "--model", "a model", *saved_by_peft("a", target_modules=["o_proj"], alpha_pattern=pattern), *QUICK
    )
    assert code == 1, shown
    assert "known as alpha-pattern-ignored" in shown


def edit_config(folder, **settings):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_strict_exits_125_for_a_setting_that_peft_does_not_know(saved_by_peft, check, tmp_path):
    adapter = saved_by_peft("a", target_modules=["o_proj"])
    edit_config(tmp_path / "a", novel_scaling=2)
    code, shown = check("--model", "a model", *adapter, "--strict", *QUICK)
    last = shown.splitlines()[-1]
    assert code == 125, shown
    assert last.startswith("COULD NOT TEST")
    assert "novel_scaling" in last


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda folder: edit_config(folder, use_dora=True), "DoRA"),
        (
            lambda f: (path := f / "adapter_config.json").write_bytes(codecs.BOM_UTF8 + path.read_bytes()),
            "BOM",
        ),
    ],
)
def test_a_launch_with_a_config_file_is_refused_in_sglangs_words(
    saved_by_peft, check, tmp_path, edit, reason
):
    saved_by_peft("a", target_modules=["o_proj"])
    edit(tmp_path / "a")
    (tmp_path / "server.yaml").write_text("model-path: a model\n")
    code, shown = check("--", "--config", str(tmp_path / "server.yaml"), "--lora-paths", "a=a")
    last = shown.splitlines()[-1]
    assert code == 125, shown
    assert last.startswith("REFUSED")
    assert reason in last


def test_the_card_decides_the_runner_and_the_way_out_has_passed(saved_by_peft, check):
    adapter = saved_by_peft("a", target_modules=["o_proj"])
    flags = ("--lora-paths", "a", "--lora-target-modules", "all", "--dtype", "bfloat16")
    code, shown = check("--model", "a model", *adapter, "--gpu", "B200", *QUICK, *flags)
    assert code == 125, shown
    assert "known as auto-runner" in shown
    assert shown.partition("this has passed:")[2].splitlines()[1].endswith("--moe-runner-backend triton")


def test_a_saved_start_up_that_names_no_dtype_exports(judge, pinned_case, tmp_path):
    case = launches.with_flags(pinned_case("int4-auto-runner"), dtype=None)
    _, verdict = exporting.export(exporting.examine(case, known.load(), judge), tmp_path)
    assert "may need quantized base weights" in verdict
    assert "repro.py passes" in verdict
    assert '"dtype": "bfloat16"' in (tmp_path / "repro.py").read_text()


def test_an_adapter_that_the_command_names_is_never_replaced_by_generated_ones(saved_by_peft, check):
    code, shown = check("--model", "a model", "--", "--lora-paths", "a=./missing")
    assert code == 2, shown
    assert "missing does not exist" in shown


def test_a_key_cannot_forge_a_line_of_output(saved_by_peft, check, tmp_path):
    adapter, path = (
        saved_by_peft("odd", target_modules=["o_proj"]),
        tmp_path / "odd/adapter_model.safetensors",
    )
    forged = "base_model.model.x\nPASS: every check agrees with the reference\u2028PASS\n.lora_A.weight"
    save_file(load_file(path) | {forged: torch.ones(4, 32)}, path)
    code, shown = check("--model", "a model", *adapter, *QUICK)
    assert code == 1, shown
    assert "x\\nPASS" in shown
    assert [line for line in shown.splitlines() if line.strip().startswith("PASS")] == []


def test_a_layout_that_cannot_run_is_said_to_be_so(check, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(shapes.load()["Qwen3.5-35B-A3B"], "bfloat16")))
    code, shown = check("--model", "config.json", "--", "--tp-size", "32")
    assert code == 2
    assert "16 query heads do not divide among 32" in shown


def test_replicated_kv_heads_of_qwen3_5_fail_before_their_fix(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(shapes.load()["Qwen3.5-35B-A3B"], "bfloat16")))
    flags = ("--tp=4", "--max-lora-rank=8", "--lora-backend=triton", "--lora-target-modules", *ATTENTION)
    done = command("check", "--model", ".", "--sglang", "0.5.11", "--", *flags)
    assert done.returncode == 1, done.stdout
    assert "kv-replication (fixed in 0.5.12)" in done.stdout


def test_flags_are_read_in_the_targets_own_spelling(judge):
    parsed = judge.parse_flags(pasted.read(["sglang", "serve", "org/name", "--max-loras-per-batch=3"]).flags)
    assert (parsed.values["max_device_loras"], parsed.given) == (
        3,
        {"max_device_loras": "--max-loras-per-batch"},
    )
    assert "--no-such-flag" in judge.parse_flags(["--no-such-flag"]).error


def test_overlap_loading_gets_no_warning_about_a_limit_of_our_own(saved_by_peft, check, tmp_path):
    flags = ("--enable-lora-overlap-loading", "--max-loaded-loras", "8")
    code, shown = check("--model", "a model", *saved_by_peft("a", target_modules=["o_proj"]), "--", *flags)
    assert code == 0, shown
    assert [one["known"] for one in report_in(tmp_path)["check"]["warnings"]] == ["overlap-load-never-waits"]
