"""Configs and adapters as people have them."""

import codecs
import json
import os
import re
from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from lora_conformance.cases import adapter_files, launch_facts, launches, shapes
from lora_conformance.cases.inputs import BadInput
from lora_conformance.cases.observations import ParsedFlags
from lora_conformance.cases.types import Adapter, Model, Override, Server, ServingCase
from lora_conformance.harness.deployments import adapter_folder, command, given_files, model_config
from lora_conformance.harness.deployments.pasted import Pasted
from lora_conformance.models.derived import configs
from lora_conformance.models.derived.adapters import Carried
from lora_conformance.models.derived.twins import Derived
from lora_conformance.models.family import MOE
from lora_conformance.models.keys import module_name
from lora_conformance.models.registry import hf_config, sites

DEEP = Model("qwen3_moe", (MOE,) * 12, hidden=24, heads=2, experts=4, top_k=2)
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
EXPERTS = ("experts.gate_proj", "experts.up_proj", "experts.down_proj")


def tensors_of(model, adapter):
    case = ServingCase("layers", model, server=Server(max_rank=8), adapters=(adapter,))
    return {
        key: torch.from_numpy(value).contiguous()
        for key, value in adapter_files.adapter_tensors(case, 0).items()
    }


def saved(folder, adapter, model=DEEP, rename=lambda key: key, more=None, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(
        json.dumps(adapter_files.adapter_config(model, adapter) | settings, indent=1)
    )
    tensors = {rename(key): value for key, value in tensors_of(model, adapter).items()} | (more or {})
    if adapter.source == "bin":
        torch.save(tensors, folder / "adapter_model.bin")
    else:
        save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def carried(folder):
    derived = Derived(configs.completed(hf_config(DEEP, "bfloat16")))
    given = adapter_folder.read(folder)
    return derived, Carried(derived, given.config, given.shapes)


def on_the_twin(folder):
    derived, adapter = carried(folder)
    return [adapter.on(derived.narrow(1), view) for view in adapter.views]


@pytest.mark.parametrize("name", shapes.load())
def test_a_config_gives_the_models_true_sites(tmp_path, name):
    model = shapes.load()[name]
    (tmp_path / "config.json").write_bytes(
        codecs.BOM_UTF8 + json.dumps(hf_config(model, "bfloat16") | {"unknown": [1]}).encode()
    )
    given = model_config.read(str(tmp_path))
    assert (sites(given.model), given.dtype) == (sites(model), "bfloat16")


@pytest.mark.parametrize(
    "adapter",
    [
        Adapter(4, 8.0, ATTENTION),
        Adapter(4, 8.0, (*ATTENTION, "embed_tokens", "lm_head"), source="bin", rslora=True),
        Adapter(4, 8.0, ATTENTION, fused=True),
        Adapter(
            4, 8.0, ("q_proj",), rank_pattern=(Override("q_proj", 2),), alpha_pattern=(Override("q_proj", 3),)
        ),
        Adapter(4, 8.0, EXPERTS, experts=(1, 3)),
        Adapter(4, 8.0, EXPERTS, expert_format="peft"),
        Adapter(4, 8.0, EXPERTS, expert_format="packed", shared_outer=True),
        Adapter(4, 8.0, (*ATTENTION, *EXPERTS), shared_outer=True),
    ],
)
def test_each_tensor_of_each_form_has_a_place_on_the_twin(tmp_path, adapter):
    _, given = carried(saved(tmp_path, adapter))
    assert {key for view in given.views for key in view.keys} == set(tensors_of(DEEP, adapter))
    assert [launches.strays(twin) for twin in on_the_twin(tmp_path)] == [[]]


def test_the_twin_keeps_the_adapters_real_key_names(tmp_path):
    def rename(key):
        return (
            key.replace("gate_proj", "w1")
            .replace("base_model.model.", "language_model.")
            .replace(".weight", ".default.weight")
        )

    (twin,) = on_the_twin(saved(tmp_path, Adapter(4, 8.0, EXPERTS, layers=(7,)), rename=rename))
    pattern = r"language_model\.model\.layers\.\d\.mlp\.experts\.\{\}\.w1\.lora_A\.default\.weight"
    assert any(re.fullmatch(pattern, tensor.key) and tensor.copies == 4 for tensor in twin.tensors)


def test_layers_that_are_adapted_differently_each_reach_the_twin(tmp_path):
    more = tensors_of(DEEP, Adapter(4, 8.0, ("q_proj",), layers=(11,)))
    twins = on_the_twin(saved(tmp_path, Adapter(4, 8.0, ATTENTION, layers=(0, 1, 2)), more=more))
    by_layer = Counter(
        (index, m.layer) for index, twin in enumerate(twins) for m in launch_facts.modules(twin)
    )
    assert set(by_layer.values()) == {1, 4}


def test_a_routers_whole_weight_is_a_stray_and_a_copy_of_the_embedding_is_not(tmp_path):
    more = {f"base_model.model.model.layers.{n}.mlp.gate.weight": torch.ones(4, 24) for n in range(12)}
    more["base_model.model.model.embed_tokens.base_layer.weight"] = torch.ones(64, 24)
    (twin,) = on_the_twin(saved(tmp_path, Adapter(4, 8.0, ATTENTION), more=more))
    assert {module_name(stray.key) for stray in launches.strays(twin)} == {"mlp.gate"}


def test_a_checkpoint_folder_one_level_up_with_spaces_a_mark_and_crlf_reads_the_same(tmp_path):
    folder = saved(tmp_path / "my run" / "checkpoint 500", Adapter(4, 8.0, ATTENTION), unknown_key={"a": 1})
    clean, config = adapter_folder.read(folder), folder / "adapter_config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))
    (folder / "training_args.bin").write_bytes(b"not weights")
    given = adapter_folder.read(folder.parent)
    assert (given.config, given.shapes, len(given.notes)) == (clean.config, clean.shapes, 2)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code was run",)


def pickled(folder, value):
    (folder / "adapter_model.safetensors").unlink()
    torch.save(value, folder / "adapter_model.bin")
    return folder / "adapter_model.bin"


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])


PLAIN = Adapter(4, 8.0, ATTENTION)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "adapter_config.json").unlink(), "holds no adapter_config.json"),
        (lambda f: (f / "adapter_model.safetensors").unlink(), "holds no weights"),
        (lambda f: cut(f / "adapter_config.json", 30), "not valid JSON"),
        (lambda f: os.truncate(f / "adapter_config.json", 1 << 30), "larger than the limit"),
        (lambda f: cut(f / "adapter_model.safetensors", 0), "is empty"),
        (lambda f: cut(f / "adapter_model.safetensors", 100), "truncated"),
        (lambda f: cut(f / "adapter_model.safetensors", -1), "truncated"),
        (lambda f: (f / "adapter_model.safetensors").write_bytes(b"\xff" * 8 + b"{}"), "header too large"),
        (lambda f: (f / "adapter_model.safetensors").write_text("version https://git-lfs"), "Git LFS"),
        (lambda f: pickled(f, {"a": RunsCode()}), "would run"),
        (lambda f: pickled(f, [1]), "other than tensors"),
        (lambda f: cut(pickled(f, {"a": torch.ones(400)}), 900), "truncated"),
        (lambda f: saved(f, PLAIN, r="4"), "r must be"),
        (lambda f: saved(f, PLAIN, peft_type="IA3"), "peft_type"),
        (lambda f: saved(f, PLAIN, alpha_pattern={"(": 2}), "regular expression"),
    ],
)
def test_a_bad_adapter_gets_one_line_and_exit_2(tmp_path, one_line_error, damage, cause):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(DEEP, "bfloat16")))
    damage(saved(tmp_path / "adapter", PLAIN))
    code, line = one_line_error("check", "--model", ".", "--adapter", "adapter")
    assert code == 2, line
    assert cause in line
    assert not (tmp_path / "code was run").exists()


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda f: saved(f, PLAIN, r=8), "has rank 4, not 8"),
        (lambda f: saved(f, PLAIN, replace(DEEP, hidden=32)), "another model"),
        (lambda f: saved(f, PLAIN, replace(DEEP, layers=(MOE,) * 13)), "layer 12"),
        (lambda f: saved(f, Adapter(4, 8.0, EXPERTS), replace(DEEP, experts=5)), "expert 4"),
        (lambda f: saved(f, Adapter(4, 8.0, ("up_proj",)), Model(hidden=24)), "another model"),
        (
            lambda f: saved(f, PLAIN, rename=lambda key: key.replace("o_proj.lora_B", "o_proj.other")),
            "lacks its other matrix",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_the_model_is_bad_input(tmp_path, judge, save, cause):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(DEEP, "bfloat16")))
    folder = adapter_folder.read(save(tmp_path / "adapter"))
    with pytest.raises(BadInput, match=cause):
        given_files.read(model_config.published(str(tmp_path)), [folder], command.Command(), judge)


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"architectures": ["NovelForCausalLM"], "model_type": "novel"}, 125, "NovelForCausalLM"),
        ({"num_hidden_layers": 10**6}, 125, "more than 512 layers"),
        ({"hidden_size": None}, 2, "hidden_size is missing"),
        ({"num_experts": "4"}, 2, "num_experts is '4'"),
    ],
)
def test_a_bad_config_gets_one_line(tmp_path, one_line_error, changes, code, cause):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(DEEP, "bfloat16") | changes))
    found, line = one_line_error("check", "--model", "config.json")
    assert found == code, line
    assert cause in line


def test_older_spellings_of_dp_attention_and_slots_are_understood():
    values = {
        "tp_size": 4,
        "dp_size": 4,
        "enable_dp_attention": True,
        "max_loras_per_batch": 3,
        "lora_backend": "triton",
    }
    values |= {"ep_size": 1, "max_lora_rank": None}
    given = {name: name for name in ("dp_size", "enable_dp_attention", "max_loras_per_batch")}
    asked = command.read(Pasted(), ParsedFlags(values, given), "")
    assert asked.flags == {"attn_dp_size": 4, "max_device_loras": 3}
