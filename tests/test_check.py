"""`check` from end to end, with adapters that PEFT itself saves."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from lora_conformance.cases import shapes
from lora_conformance.harness.deployments import launch
from lora_conformance.models.registry import hf_config

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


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


def report_in(folder):
    return json.loads((folder / "conformance-report/report.json").read_text())


def test_a_plain_adapter_passes_with_a_pasted_command(saved_by_peft, command, tmp_path):
    adapters = (
        *saved_by_peft("plain", target_modules=ATTENTION),
        *saved_by_peft("as bin", False, target_modules=["o_proj"]),
    )
    pasted = "python3 -m sglang.launch_server --model-path org/name --tp 2 --ep 2 --port 30000 --lora-backend csgmv"
    done = command("check", "--model", "a model", *adapters, "--", *pasted.split())
    assert (done.returncode, done.stdout.splitlines()[-1][:4]) == (0, "PASS"), done.stdout + done.stderr
    summary = report_in(tmp_path)["check"]
    assert summary["flags"]["ignored"] == ["--model-path", "--port"]
    assert [(line["status"], line["tensors"]) for line in summary["tensors"]["plain"]] == [("applied", 24)]


def test_lost_experts_and_a_wrong_scale_are_named_and_replay(saved_by_peft, command, tmp_path):
    experts = saved_by_peft("experts", target_modules=[*ATTENTION, "gate_proj", "up_proj", "down_proj"])
    done = command(
        "check",
        "--model",
        "a model",
        *experts,
        *saved_by_peft("rs", target_modules=ATTENTION, use_rslora=True),
    )
    assert done.returncode == 1, done.stdout + done.stderr
    report = report_in(tmp_path)
    assert {finding["known"] for finding in report["findings"]} == {"peft-batched-experts", "rslora-ignored"}
    statuses = {
        name: {line["status"]: line["tensors"] for line in lines}
        for name, lines in report["check"]["tensors"].items()
    }
    assert statuses == {"experts": {"applied": 24, "dropped": 12}, "rs": {"applied wrongly": 24}}
    assert ("0.5 times what it should be" in done.stdout, "workaround: " in done.stdout) == (True, True)
    assert command("replay", f"conformance-report/{report['findings'][0]['case']}").returncode == 1


def test_a_regular_expression_for_targets_is_refused_with_sglangs_reason(saved_by_peft, command, tmp_path):
    adapter, config = (
        saved_by_peft("regex", target_modules=["o_proj"]),
        tmp_path / "regex/adapter_config.json",
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": r".*\.o_proj"}))
    done = command("check", "--model", "a model", *adapter)
    assert (done.returncode, "6 tensors refused" in done.stdout, "REFUSED" in done.stdout) == (
        125,
        True,
        True,
    )


def test_a_key_cannot_forge_a_line_of_output(saved_by_peft, command, tmp_path):
    adapter, path = (
        saved_by_peft("odd", target_modules=["o_proj"]),
        tmp_path / "odd/adapter_model.safetensors",
    )
    forged = "base_model.model.x\nPASS: every check agrees with the reference\u2028PASS\n.lora_A.weight"
    save_file(load_file(path) | {forged: torch.ones(4, 32)}, path)
    done = command("check", "--model", "a model", *adapter)
    assert (done.returncode, "x\\nPASS" in done.stdout) == (1, True), done.stdout + done.stderr
    assert [line for line in done.stdout.splitlines() if line.strip().startswith("PASS")] == []


def test_a_layout_that_cannot_run_is_said_to_be_so(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(shapes.load()["Qwen3.5-35B-A3B"], "bfloat16")))
    done = command("check", "--model", "config.json", "--", "--tp-size", "32")
    assert (done.returncode, "16 query heads do not divide among 32" in done.stderr) == (2, True)


@pytest.mark.parametrize(("release", "code"), [("0.5.11", 1), ("0.5.12", 0)])
def test_replicated_kv_heads_of_qwen3_5_fail_until_their_fix(command, tmp_path, release, code):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(shapes.load()["Qwen3.5-35B-A3B"], "bfloat16")))
    done = command(
        "check", "--model", ".", "--sglang", release, "--", "--tp", "4", "--lora-target-modules", *ATTENTION
    )
    assert (done.returncode, "kv-replication (fixed in 0.5.12)" in done.stdout) == (code, bool(code)), (
        done.stdout
    )
    assert "tp 4" in done.stdout


def test_flags_are_read_in_the_targets_own_spelling(judge):
    parsed = judge.parse_flags(
        launch.without_program(["sglang", "serve", "org/name", "--max-loras-per-batch=3"])
    )
    assert (parsed.values["max_device_loras"], parsed.given) == (
        3,
        {"max_device_loras": "--max-loras-per-batch"},
    )
    assert "--no-such-flag" in judge.parse_flags(["--no-such-flag"]).error
