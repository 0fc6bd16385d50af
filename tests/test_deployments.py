"""`check` starts a launch as it is given, and reads the files that SGLang does."""

import json
import shlex

import huggingface_hub
import pytest
import torch
from reports_of_check import report_in, statuses_in
from safetensors.torch import save_file

from lora_conformance.cases import launches
from lora_conformance.cases.recipes import AdapterRecipe, Recipe
from lora_conformance.harness.search import architectures
from lora_conformance.models.keys import module_name

SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256, "num_hidden_layers": 2}
DENSE = SIZES | {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 2, "dtype": "float16"}
MOE = DENSE | {"architectures": ["Qwen3MoeForCausalLM"], "num_key_value_heads": 2, "head_dim": 64}
MOE |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATE = "--enable-lora --max-lora-rank 1 --lora-backend triton --lora-target-modules"
ON_EXPERTS = f"{LATE} gate_proj up_proj down_proj"
DP = "--tp 2 --attn-dp-size 2"
EAGER = "--disable-decode-cuda-graph --disable-prefill-cuda-graph"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ADAPTER = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["o_proj"]}
SECRET = "hunter2Xyz"


def write_adapter(folder, **more):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(ADAPTER))
    key = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    tensors = {key.format("A"): torch.ones(1, 128), key.format("B"): torch.ones(128, 1)}
    save_file(tensors | more, folder / "adapter_model.safetensors")


@pytest.fixture
def launch(check, tmp_path):
    """Returns the last line and the whole output. The folder `a` has an adapter."""
    write_adapter(tmp_path / "a")

    def run(command, config=DENSE, options=""):
        (tmp_path / "config.json").write_text(json.dumps(config))
        _, shown = check("--model", ".", *options.split(), "--", *shlex.split(command))
        return shown.splitlines()[-1], shown

    return run


@pytest.mark.parametrize(
    ("command", "options", "reason"),
    [
        ("--lora-paths a --served-model-name llama3:8b", "", "cannot contain a colon"),
        ("--lora-paths twice=a twice=a", "", "twice"),
        (f"{LATE} o_proj --dp-size 2", "--adapter a", "replicas are not supported"),
        ("SGLANG_EXPERIMENTAL_LORA_OPTI=1 --lora-paths a --lora-backend triton_v2", "", "LORA_OPTI"),
    ],
)
def test_what_sglang_refuses_is_refused(launch, command, options, reason):
    last, shown = launch(command, options=options)
    assert last.startswith("REFUSED"), shown
    assert reason in last


def test_an_adapter_is_not_pinned_unasked_and_a_second_slot_is_tried(launch):
    last, shown = launch(f"{LATE} o_proj {DP} --max-loras-per-batch 1", MOE, "--adapter a")
    assert last.startswith("REFUSED: SGLang declines this: DP-attention LoRA requires pinned"), shown
    assert '"pinned": true}\' --max-device-loras 2' in shown.partition("this has passed")[2]


def test_a_fault_does_not_hide_a_refusal(launch, pinned_case):
    int4 = json.loads(pinned_case("int4-auto-runner").config)["quantization_config"]
    flags = f"{ON_EXPERTS} o_proj {DP} --max-loras-per-batch 2"
    last, shown = launch(flags, MOE | {"quantization_config": int4, "dtype": "bfloat16"}, "--adapter a")
    assert last.startswith("FAIL"), shown
    assert "it also declines this: DP-attention LoRA requires pinned" in last


def test_the_last_line_says_that_generated_adapters_were_pinned(launch):
    last, shown = launch(f"{LATE} o_proj {DP} --max-loras-per-batch 2 --max-lora-rank 2", MOE)
    assert last.startswith("PASS"), shown
    assert "pinned=True" in last


def test_a_launch_without_graphs_in_a_container_passes_strictly(launch):
    command = f"docker run -v .:/mnt image python -m sglang.launch_server --lora-paths a=/mnt/a {EAGER}"
    last, shown = launch(command, options="--strict")
    assert last == "PASS: every check agrees with the reference", shown


def test_the_format_is_read_from_beside_the_config_and_its_method_is_built(launch, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(
        '{"quantization": {"quant_algo": "FP8", "exclude_modules": []}}'
    )
    last, shown = launch(f"{ON_EXPERTS} --moe-runner-backend triton", MOE)
    assert last.startswith("FAIL"), shown
    assert "ModelOptFp8MoEMethod must implement" in shown


def test_a_format_is_converted_as_on_the_card(launch):
    last, shown = launch(f"--lora-paths a {EAGER}", DENSE | {"quantization_config": AWQ, "dtype": "bfloat16"})
    assert (
        last == "PASS: every check agrees with the reference; not tested: values on awq_marlin base weights"
    ), shown


def test_experts_that_cannot_be_built_here_decide_the_verdict_only_under_lora(launch):
    assert launch(f"{ON_EXPERTS} --moe-a2a-backend deepep --tp 2", MOE)[0].startswith("COULD NOT TEST")
    last, shown = launch("--lora-paths a --moe-a2a-backend deepep --tp 2", MOE)
    assert last.startswith("PASS"), shown
    assert "started with: the experts on the triton runner" in last


def test_a_far_slot_fails_and_no_secret_is_printed_or_saved(launch, tmp_path):
    secrets = f"""--api-key {SECRET} --hicache-storage-backend-extra-config '{{"password": "{SECRET}"}}'"""
    flags = "--lora-paths a --max-lora-rank 256 --max-loras-per-batch 64 --lora-target-modules o_proj embed_tokens"
    last, shown = launch(f"HF_TOKEN={SECRET} sglang serve {flags} {secrets}", DENSE | {"vocab_size": 151936})
    assert last.startswith("FAIL"), shown
    assert [finding["known"] for finding in report_in(tmp_path)["findings"]] == ["int32-slot-offset"]
    assert "--max-device-loras 55" in shown.partition("this has passed")[2]
    assert SECRET not in shown


@pytest.mark.parametrize(
    ("sizes", "flags", "name"),
    [
        (
            {"num_experts": 64, "hidden_size": 1 << 15},
            "--max-lora-rank 1024 --max-loras-per-batch 1",
            "expert",
        ),
        ({"moe_intermediate_size": 1 << 14}, "--chunked-prefill-size 131072", "token"),
    ],
)
def test_a_far_expert_or_token_fails(launch, sizes, flags, name):
    targets = "--lora-target-modules o_proj gate_proj down_proj" if name == "expert" else ""
    last, shown = launch(f"{ON_EXPERTS} {flags} {targets}", MOE | sizes)
    assert last.startswith("FAIL"), shown
    assert f"known as int32-{name}-offset" in shown


def test_merged_weights_beside_the_adapter_are_loaded_and_the_case_has_no_secret(launch, tmp_path):
    save_file(
        {"model.layers.0.self_attn.o_proj.weight": torch.ones(128, 128)}, tmp_path / "a/model.safetensors"
    )
    (tmp_path / "a/adapter_config.json").write_text(json.dumps(ADAPTER | {"token": SECRET}))
    _, shown = launch(
        f"""--lora-paths a --hicache-storage-backend-extra-config '{{"password": "{SECRET}"}}'"""
    )
    assert "known as other-files-loaded" in shown
    saved = [path.read_text() for path in (tmp_path / "conformance-report").rglob("*.*")]
    assert len(saved) == 4
    assert not any(SECRET in text for text in saved)


def test_empty_tensors_are_not_skipped(launch, tmp_path):
    key = "base_model.model.model.layers.1.self_attn.o_proj.lora_{}.weight"
    write_adapter(tmp_path / "b", **{key.format(side): torch.empty(0) for side in "AB"})
    assert "known as empty-tensors-kill" in launch("--lora-paths b")[1]
    assert statuses_in(tmp_path) == {"b": {"lost in a crash": 4}}


def test_a_nested_override_is_merged_as_sglang_does(judge):
    config = {
        "model_type": "qwen2_5_vl",
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "text_config": SIZES,
    }
    merged = judge.overridden(config, {"text_config": {"num_hidden_layers": 5}})
    assert merged["text_config"] == SIZES | {"num_hidden_layers": 5}


def test_the_hub_is_asked_for_the_revision_and_for_every_file_that_sglang_loads(check, tmp_path, monkeypatch):
    write_adapter(tmp_path / "hub")
    (tmp_path / "hub/config.json").write_text(json.dumps(DENSE))
    asked = {}

    def snapshot_download(name, **options):
        asked[name] = options
        return tmp_path / "hub"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    words = "--model-path org/model --revision v2 --lora-paths org/adapter --served-model-name a:b"
    assert check("--", "HF_TOKEN=hf_abc", *words.split())[0] == 125
    assert (asked["org/model"]["revision"], asked["org/model"]["token"]) == ("v2", "hf_abc")
    assert "*quant*.json" in asked["org/model"]["allow_patterns"]
    assert "*.safetensors" in asked["org/adapter"]["allow_patterns"]


def test_qwen3_next_fuses_its_shared_expert_as_on_the_card(judge):
    case = architectures.case_of(
        "Qwen3NextForCausalLM",
        Recipe("start-up", (AdapterRecipe(names=("down_proj", "gate_proj", "up_proj")),)),
    )
    outcome = judge.evaluate(launches.with_flags(case, dtype="bfloat16"))
    assert outcome.verdict == "pass"
    assert not any("shared_expert" in wrapper.name for wrapper in outcome.wrappers)


def test_a_towers_module_is_not_counted_with_the_language_models():
    keys = ("model.visual.blocks.0.mlp.up_proj.lora_A.weight", "model.layers.0.mlp.up_proj.lora_A.weight")
    assert list(map(module_name, keys)) == ["visual.mlp.up_proj", "mlp.up_proj"]


@pytest.mark.parametrize(
    ("command", "config", "known"),
    [
        ("--lora-paths a --enable-memory-saver", DENSE, []),
        (f"{ON_EXPERTS} --moe-runner-backend triton", MOE, ["update-skips-experts"]),
        ("--lora-paths a", DENSE | {"quantization_config": BLOCK_FP8}, ["update-keeps-scales"]),
        ("--lora-paths a --enable-streaming-session", DENSE, ["session-keeps-other-keys"]),
    ],
)
def test_what_a_client_may_do_is_run_and_warned_of(launch, tmp_path, command, config, known):
    last, shown = launch(f"{command} {EAGER}", config)
    assert last.startswith("PASS"), shown
    assert "values after a weight update" in shown
    assert [one["known"] for one in report_in(tmp_path)["check"]["warnings"]] == known
