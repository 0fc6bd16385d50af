"""Turns a Hugging Face config into a model at its true size. Only JSON is read, and no code is run."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...strategies.cases.families import FAMILIES
from ...strategies.cases.inputs import BadInput, read_json
from ...strategies.cases.types import Dtype, Layer, Model
from ...strategies.cases.validity import model_problem
from ..errors import CannotTest, one_line

_FAMILIES = {
    **{name: name for name, family in FAMILIES.items() if not family.pool_only},
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "qwen3_5"),
    **dict.fromkeys(("kimi_k2", "kimi_k25"), "deepseek_v3"),
}
_ARCHITECTURES = {
    "Llama": "llama",
    "Qwen3Moe": "qwen3_moe",
    **dict.fromkeys(("Qwen3_5", "Qwen3_5Moe"), "qwen3_5"),
    **dict.fromkeys(("DeepseekV3", "KimiK25"), "deepseek_v3"),
    "NemotronH": "nemotron_h",
    "GptOss": "gpt_oss",
}
_MOST_LAYERS = 512


@dataclass(frozen=True)
class GivenModel:
    model: Model
    dtype: Dtype
    # What the config has that the check leaves out.
    untested: tuple[str, ...]


def _fetched(name: str) -> Path:
    # Imported here, since only a model id needs it. It comes with transformers.
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        reason = one_line(str(error).strip().partition("\n")[0])[:200]
        raise BadInput(
            f"{name} is no file or folder, and its config cannot be fetched from Hugging Face: {reason}"
        ) from None


def _located(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        below = sorted(path.glob("*/config.json"))
        return below[0] if len(below) == 1 and not (path / "config.json").exists() else path / "config.json"
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith(".json")
    return _fetched(name) if is_id and not path.exists() else path


class _Config:
    def __init__(self, path: Path) -> None:
        self.path, self.outer = path, read_json(path, "model config")
        nested = self.outer.get("text_config")
        self.values = self.outer | (nested if isinstance(nested, dict) else {})

    def count(self, *names: str, default: int | None = None, least: int = 1) -> int:
        name = next((name for name in names if self.values.get(name) is not None), None)
        if name is None and default is not None:
            return default
        value = self.values.get(name or "")
        if type(value) is not int or not least <= value <= 1 << 20:
            found = (
                "is missing"
                if name is None
                else f"is {repr(value)[:40]}, not a whole number from {least} to 1,048,576"
            )
            raise BadInput(f"in the model config {self.path}, {name or names[0]} {found}")
        return value

    def cannot_build(self, what: str) -> CannotTest:
        return CannotTest(f"the suite cannot build {what} (in {self.path})")

    def family(self) -> str:
        listed = self.outer.get("architectures") or self.values.get("architectures")
        name = str(listed[0] if isinstance(listed, list) and listed else self.values.get("model_type") or "")
        if not name:
            raise BadInput(
                f"{self.path} is not a model config: it has neither architectures nor a model_type"
            )
        family = _ARCHITECTURES.get(
            re.sub("For(CausalLM|ConditionalGeneration)$", "", name)
        ) or _FAMILIES.get(name)
        if family is None:
            raise self.cannot_build(f"the architecture {name[:80]}; it knows {', '.join(_ARCHITECTURES)}")
        return family

    def per_layer(self, name: str, meanings: dict[str, Any]) -> list[Any]:
        listed = self.values[name]
        if not isinstance(listed, list | str) or not all(str(item) in meanings for item in listed):
            raise self.cannot_build(f"a model whose {name} is not made of {', '.join(meanings)}")
        return [meanings[item] for item in listed]


def _depth(config: _Config) -> range:
    depth = config.count("num_hidden_layers")
    if depth > _MOST_LAYERS:
        raise config.cannot_build(f"a model of more than {_MOST_LAYERS} layers")
    return range(depth)


def _qwen3_5(config: _Config) -> dict[str, Any]:
    ffn: Any = "moe" if config.values.get("num_experts") else "dense"
    if config.values.get("layer_types"):
        mixers = config.per_layer(
            "layer_types", {"linear_attention": "linear", "full_attention": "attention"}
        )
    else:
        interval = config.count("full_attention_interval", default=4)
        mixers = ["linear" if (index + 1) % interval else "attention" for index in _depth(config)]
    state_size = config.count("linear_key_head_dim", default=128)
    if state_size != config.count("linear_value_head_dim", default=128):
        raise config.cannot_build("linear attention whose key and value heads differ in size")
    return {
        "layers": [Layer(mixer, ffn) for mixer in mixers],
        "head_size": config.count("head_dim", default=256),
        "output_gate": bool(config.values.get("attn_output_gate", True)),
        "shared_inner": config.count("shared_expert_intermediate_size", default=0, least=0) * (ffn == "moe"),
        "state_heads": config.count("linear_num_value_heads", default=32),
        "state_key_heads": config.count("linear_num_key_heads", default=16),
        "state_size": state_size,
    }


def _deepseek_v3(config: _Config) -> dict[str, Any]:
    head_size = config.count("qk_nope_head_dim")
    if not config.values.get("q_lora_rank") or config.count("v_head_dim") != head_size:
        raise config.cannot_build("latent attention without q_lora_rank, or with a v_head_dim of its own")
    if config.count("moe_layer_freq", default=1) != 1:
        raise config.cannot_build("a model whose moe_layer_freq is not 1")
    dense = config.count("first_k_dense_replace", default=0, least=0)
    return {
        "layers": [Layer("attention", "dense" if index < dense else "moe") for index in _depth(config)],
        "kv_heads": 1,
        "head_size": head_size,
        "rope_size": config.count("qk_rope_head_dim"),
        "q_latent": config.count("q_lora_rank"),
        "kv_latent": config.count("kv_lora_rank"),
        "shared_inner": config.count("n_shared_experts", default=1) * config.count("moe_intermediate_size"),
    }


def _nemotron_h(config: _Config) -> dict[str, Any]:
    if config.values.get("moe_latent_size"):
        raise config.cannot_build("experts behind a latent projection")
    attention, moe, mlp, mamba = FAMILIES["nemotron_h"].layer_kinds
    if config.values.get("hybrid_override_pattern"):
        layers = config.per_layer("hybrid_override_pattern", {"*": attention, "E": moe, "-": mlp, "M": mamba})
    elif config.values.get("layers_block_type"):
        names = {"attention": attention, "full_attention": attention, "moe": moe, "mlp": mlp}
        layers = config.per_layer("layers_block_type", names | {"mamba": mamba, "linear_attention": mamba})
    else:
        raise BadInput(f"in the model config {config.path}, hybrid_override_pattern is missing")
    shared = config.count("moe_shared_expert_intermediate_size", default=0, least=0)
    return {
        "layers": layers,
        "shared_inner": shared * config.count("n_shared_experts", default=1, least=0),
        "state_heads": config.count("mamba_num_heads"),
        "state_key_heads": config.count("n_groups", "mamba_n_groups"),
        "state_size": config.count("mamba_head_dim"),
    }


def _fields(config: _Config, family: str) -> dict[str, Any]:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    fields: dict[str, Any] = {
        "family": family,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.count("num_key_value_heads", default=heads),
        "head_size": config.count("head_dim", "attention_head_dim", default=max(1, hidden // heads)),
        "vocab": config.count("vocab_size"),
    }
    if own := {"qwen3_5": _qwen3_5, "deepseek_v3": _deepseek_v3, "nemotron_h": _nemotron_h}.get(family):
        fields |= own(config)
    elif config.values.get("mlp_only_layers") or config.count("decoder_sparse_step", default=1) != 1:
        raise config.cannot_build("a Qwen3-MoE with dense layers")
    else:
        fields["layers"] = [FAMILIES[family].layer_kinds[0] for _ in _depth(config)]
    kinds = {layer.ffn for layer in fields["layers"]}
    if "dense" in kinds:
        fields["inner"] = config.count("intermediate_size")
    if "moe" not in kinds:
        return fields | {"shared_inner": 0}
    return fields | {
        "experts": config.count("num_experts", "n_routed_experts", "num_local_experts"),
        "top_k": config.count("num_experts_per_tok", "experts_per_token"),
        "expert_inner": config.count("moe_intermediate_size", "intermediate_size"),
    }


def read(name: str) -> GivenModel:
    config = _Config(_located(name))
    try:
        model = msgspec.convert(msgspec.to_builtins(_fields(config, config.family())), Model)
    except msgspec.ValidationError as error:
        raise config.cannot_build(f"a model of these sizes: {error}") from None
    if reason := model_problem(model):
        raise config.cannot_build(f"this model: {reason}")
    # SGLang serves a float32 checkpoint in float16.
    dtype: Dtype = (
        "bfloat16"
        if "bfloat16" in (config.values.get("dtype"), config.values.get("torch_dtype"))
        else "float16"
    )
    left_out = {"quantization_config": "quantized base weights", "tie_word_embeddings": "tied embeddings"}
    return GivenModel(model, dtype, tuple(text for key, text in left_out.items() if config.values.get(key)))
