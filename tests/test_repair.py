"""`repair` writes what PEFT computes, in a form that SGLang's real server reads as PEFT does."""

import contextlib
import json
import shlex

import peft
import pytest
import torch
import transformers
from real_servers import tiny_model
from reports_of_check import report_in
from safetensors.torch import load_file, save_file

from lora_conformance.cases.inputs import BadInput
from lora_conformance.cli.main import main
from lora_conformance.harness.adapters import repair, writing
from lora_conformance.harness.adapters.update import AdapterUpdate
from lora_conformance.harness.deployments import adapter_folder
from lora_conformance.harness.deployments.examination import Examination
from lora_conformance.harness.errors import CannotTest
from lora_conformance.harness.preflight import check as check_in_python
from lora_conformance.models.derived import configs, generated, settings
from lora_conformance.models.derived.twins import Derived

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PROMPT = list(range(10, 130, 10))
KINDS = {
    "rslora": {"target_modules": ATTENTION, "use_rslora": True},
    "patterns": {
        "target_modules": ATTENTION,
        "rank_pattern": {"k_proj": 2, "layers.1.self_attn.o_proj": 7},
        "alpha_pattern": {"v_proj": 3},
    },
    "q alone": {"target_modules": ["q_proj"]},
    "v alone, pickled": {"target_modules": ["v_proj"], "safetensors": False},
    "a pattern of targets": {"target_modules": r".*\.1\.self_attn\.[ko]_proj"},
    "fused experts": {"target_modules": ["o_proj"], "target_parameters": EXPERTS},
    "one side of the experts": {"target_modules": [], "target_parameters": EXPERTS[1:]},
    "the vocabulary": {"target_modules": r".*(embed_tokens|lm_head)"},
}


def adapted(model, **asked):
    transformers.utils.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    torch.manual_seed(0)
    wrapped = settings.adapted(base, {"r": 4, "lora_alpha": 8} | asked)
    for name, weight in wrapped.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=1 / 8)
    return wrapped.eval()


def saved_by_peft(model, folder, safetensors=True, **asked):
    adapted(model, **asked).save_pretrained(folder, safe_serialization=safetensors)
    return folder


def repaired(folder, model):
    out = folder.with_name("out")
    assert main(["repair", str(folder), str(out), "--model", str(model)]) == 0
    return out


def pefts_logprobs(wrapped):
    ids = torch.tensor([PROMPT])
    with torch.no_grad():
        return wrapped(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def served_logprobs(server, folder):
    with server.serving("a", folder) if folder else contextlib.nullcontext():
        asked = {"return_logprob": True, "logprob_start_len": 0, "sampling_params": {"max_new_tokens": 1}}
        answer = server.post("generate", input_ids=PROMPT, lora_path=folder and "a", **asked)
    return torch.tensor([entry[0] for entry in answer["meta_info"]["input_token_logprobs"][1:]])


@pytest.mark.parametrize("kind", KINDS)
def test_a_repaired_adapter_gives_pefts_logprobs_through_the_real_engine(real_server, tmp_path, kind):
    folder = saved_by_peft(real_server.model, tmp_path / "a", **KINDS[kind])
    wrapped = adapted(real_server.model, **{k: v for k, v in KINDS[kind].items() if k != "safetensors"})
    wanted = pefts_logprobs(wrapped)
    with wrapped.disable_adapter():
        base = pefts_logprobs(wrapped)
    # The two differ by this much with no adapter at all.
    control = (served_logprobs(real_server, None) - base).abs().max()
    got = served_logprobs(real_server, repaired(folder, real_server.model))
    assert (got - wanted).abs().max() < 4 * control < (base - wanted).abs().max() / 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny") / "model", moe_intermediate_size=64)


def test_peft_reads_the_repaired_form_too(model, tmp_path):
    out = repaired(saved_by_peft(model, tmp_path / "a", **KINDS["patterns"]), model)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    got, wanted = peft.PeftModel.from_pretrained(base, out), adapted(model, **KINDS["patterns"])
    torch.testing.assert_close(pefts_logprobs(got), pefts_logprobs(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0", None])
def test_square_experts_are_read_as_their_release_of_peft_wrote_them(
    model, tmp_path, one_line_error, version
):
    folder = saved_by_peft(model, tmp_path / "a", **KINDS["one side of the experts"])
    config = json.loads((folder / writing.CONFIG).read_text())
    (folder / writing.CONFIG).write_text(json.dumps(config | {"peft_version": version}))
    if not version:
        assert "needs a peft_version" in one_line_error("repair", folder, "out", "--model", model)[1]
        return
    given, written = load_file(folder / writing.WEIGHTS), load_file(repaired(folder, model) / writing.WEIGHTS)
    stem = "base_model.model.model.layers.1.mlp.experts"
    a, b = given[f"{stem}.lora_A.weight"].reshape(4, 4, 64), given[f"{stem}.lora_B.weight"].reshape(64, 4, 4)
    wanted = torch.einsum("ore,eri->eio" if version == "0.18.1" else "ore,eri->eoi", b, a)[2]
    got = written[f"{stem}.2.down_proj.lora_B.weight"] @ written[f"{stem}.2.down_proj.lora_A.weight"]
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(
    ("architecture", "names", "experts", "targets"),
    [
        ("GptOssForCausalLM", "gate_up_proj down_proj", "peft", "down_proj gate_up_proj"),
        ("Qwen3_5ForConditionalGeneration", "in_proj_qkv", "numbered", "in_proj_qkvz"),
        ("DeepseekV3ForCausalLM", "kv_a_proj_with_mqa", "numbered", "kv_a_proj_with_mqa q_a_proj"),
        ("Qwen3MoeForCausalLM", "up_proj", "shared-outer", "down_proj gate_proj up_proj"),
        ("LlamaForCausalLM", "up_proj", "numbered", "gate_proj up_proj"),
        ("NemotronHForCausalLM", "embeddings", "numbered", "embed_tokens"),
    ],
)
def test_check_passes_the_repaired_form_of_other_layers(
    check, tmp_path, monkeypatch, architecture, names, experts, targets
):
    monkeypatch.setattr(Examination, "on_other_paths", lambda _: ())
    few = {
        "num_local_experts": 4,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    }
    default = configs.default(architecture)
    twin = Derived(default | {name: few[name] for name in few.keys() & default.keys()}).narrow(1)
    (tmp_path / "config.json").write_text(json.dumps(twin.config))
    config, shapes = generated.adapter(twin, names.split(), experts, {"r": 2, "lora_alpha": 4})
    (folder := tmp_path / "a").mkdir()
    (folder / writing.CONFIG).write_text(json.dumps(config | {"peft_version": peft.__version__}))
    save_file({key: torch.randn(shape) for key, shape in shapes.items()}, folder / writing.WEIGHTS)
    out = repaired(folder, tmp_path)
    assert json.loads((out / writing.CONFIG).read_text())["target_modules"] == targets.split()
    code, shown = check(
        "--model", ".", "--adapter", "out", "--", "--lora-backend=triton", "--moe-runner-backend=triton"
    )
    assert code == 0, shown


@pytest.mark.parametrize(
    ("asked", "name"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"target_parameters": ["mlp.gate.weight"]}, "mlp.gate"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(model, tmp_path, one_line_error, asked, name):
    folder = saved_by_peft(model, tmp_path / "a", target_modules=["o_proj"], **asked)
    code, line = one_line_error("repair", folder, "new/out", "--model", model)
    assert code == 2
    assert name in line
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_nothing_is_overwritten(model, tmp_path, one_line_error):
    folder = saved_by_peft(model, tmp_path / "a", target_modules=["o_proj"])
    before = (folder / writing.WEIGHTS).read_bytes()
    assert "never overwrites" in one_line_error("repair", folder, folder, "--model", model)[1]
    assert (folder / writing.WEIGHTS).read_bytes() == before


def test_a_wrong_result_is_caught_as_it_is_read_back(model, tmp_path):
    folder = adapter_folder.read(saved_by_peft(model, tmp_path / "a", **KINDS["patterns"]))
    update = AdapterUpdate(
        Derived(configs.completed(json.loads((model / "config.json").read_text()))), folder
    )
    plain = update.plain(modules=["self_attn.q_proj", "self_attn.k_proj", "self_attn.o_proj"])
    with pytest.raises(CannotTest, match="v_proj came out different"):
        repair.write(update, plain, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_check_prints_a_repair_that_works(model, check, tmp_path):
    saved_by_peft(model, tmp_path / "an adapter", **KINDS["rslora"])
    code, shown = check(
        "--", "--model-path", str(model), "--lora-paths", "a=an adapter", "--lora-backend=triton"
    )
    summary, (finding,) = report_in(tmp_path)["check"], report_in(tmp_path)["findings"]
    assert (code, summary["verdict_word"]) == (1, "FAIL")
    assert "repair" in finding["workaround"]
    assert summary["repairs"][0]["command"] in shown
    assert main(shlex.split(summary["repairs"][0]["command"])[1:]) == 0
    assert "'a=an adapter-repaired'" in summary["passing_command"]
    assert check("--", *shlex.split(summary["passing_command"]))[0] == 0


def test_the_python_call_takes_an_engines_arguments(model, tmp_path):
    folder = saved_by_peft(model, tmp_path / "a", target_modules=["o_proj"])
    engine = {
        "model_path": model,
        "enable_lora": True,
        "lora_target_modules": {"o_proj"},
        "api_key": "hunter2Xyz",
    }
    engine |= {"lora_backend": "triton", "disable_radix_cache": False, "max_lora_rank": 2, "revision": None}
    result = check_in_python(folder, loading="as-tensors", sglang="1.0.1", **engine)
    assert (result.verdict, bool(result)) == ("REFUSED", False), result
    assert result.passing_changes
    assert "when loaded as tensors" in result.output
    assert "hunter2Xyz" not in repr(result)
    with pytest.raises(BadInput, match="nowhere does not exist"):
        check_in_python("nowhere", model_path=model)


def test_an_engines_misspelt_argument_is_named(model, check, tmp_path):
    (tmp_path / "engine.json").write_text(json.dumps({"model_path": str(model), "tp_sise": 2}))
    code, shown = check("--engine-args", "engine.json")
    assert code == 2
    assert "unrecognized arguments: --tp-sise" in shown
