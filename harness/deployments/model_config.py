"""Finds and reads a model's config. One of a described family also gives that family's model, at its true size."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...cases.inputs import BadInput, read_json
from ...cases.types import Dtype, Model
from ...cases.validity import model_problem
from ...models.family import Family
from ...models.published import CannotBuild, PublishedConfig
from ...models.registry import FAMILIES
from ..errors import CannotTest
from . import hub, secrets

_MOST_EXPERTS = 4096
_OF_THE_FORMAT = "*quant*.json"
_COUNTS = re.compile(
    r"hidden_size|vocab_size|num_(hidden_layers|attention_heads|key_value_heads)|(num|n)_(routed_|local_)?experts"
)
_NEEDED = ("hidden_size", "vocab_size", "num_attention_heads")


@dataclass(frozen=True)
class GivenModel:
    model: Model
    dtype: Dtype
    # What the config has that the check leaves out.
    untested: tuple[str, ...]


def is_on_the_hub(name: str) -> bool:
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith(".json")
    return bool(is_id) and not Path(name).exists()


def _located(name: str, **hub_options: str | None) -> Path:
    if is_on_the_hub(name):
        return hub.fetched(name, ["config.json", _OF_THE_FORMAT], "model", **hub_options) / "config.json"
    path = Path(name).expanduser()
    if path.is_dir():
        below = sorted(path.glob("*/config.json"))
        return below[0] if len(below) == 1 and not (path / "config.json").exists() else path / "config.json"
    return path


def format_files(config: PublishedConfig) -> tuple[tuple[str, str], ...]:
    """The files beside the config that may say how the weights are stored, each with its text."""
    return tuple(
        (path.name, json.dumps(secrets.hidden(read_json(path, "quantization config"))))
        for path in sorted(config.path.parent.glob(_OF_THE_FORMAT))
        if re.fullmatch(r"(hf_)?quant\w*(config|description)", path.stem)
    )


def _require_sound_counts(config: PublishedConfig) -> None:
    """Refuses bad counts before transformers takes its time to build the model."""
    if not any(config.values.get(name) for name in ("architectures", "model_type")):
        raise BadInput(f"{config.path} is not a model config: it has neither architectures nor a model_type")
    for name in filter(_COUNTS.fullmatch, config.values):
        count = config.count(
            name, default=None if name in _NEEDED else 0, least=0 if "experts" in name else 1
        )
        if "experts" in name and count > _MOST_EXPERTS:
            raise CannotBuild(f"a model of more than {_MOST_EXPERTS:,} experts")
    if config.values.get("num_hidden_layers"):
        config.depth()


def published(name: str, **hub_options: str | None) -> PublishedConfig:
    config = PublishedConfig(_located(name, **hub_options))
    try:
        _require_sound_counts(config)
    except CannotBuild as error:
        raise CannotTest(f"the suite cannot build {error} (in {config.path})") from None
    return config


def _without_task(architecture: str) -> str:
    return re.sub("For(CausalLM|ConditionalGeneration)$", "", architecture)


def _family(config: PublishedConfig) -> Family:
    listed = config.outer.get("architectures") or config.values.get("architectures")
    name = str(listed[0] if isinstance(listed, list) and listed else config.values.get("model_type") or "")
    if not name:
        raise BadInput(f"{config.path} is not a model config: it has neither architectures nor a model_type")
    runnable = [family for family in FAMILIES.values() if not family.pool_only]
    by_class = {_without_task(known): family for family in runnable for known in family.architectures}
    by_type = {known: family for family in runnable for known in (family.name, *family.other_model_types)}
    found = by_class.get(_without_task(name)) or by_type.get(name)
    if found is None:
        raise CannotBuild(
            f"the architecture {name[:80]}, which neither transformers nor a described family has"
        )
    return found


def _fields(config: PublishedConfig) -> dict[str, Any]:
    family = _family(config)
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    fields: dict[str, Any] = {
        "family": family.name,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.count("num_key_value_heads", default=heads),
        "head_size": config.count("head_dim", "attention_head_dim", default=max(1, hidden // heads)),
        "vocab": config.count("vocab_size"),
    }
    fields |= family.read_config(config)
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


def _model(config: PublishedConfig) -> Model:
    try:
        model = msgspec.convert(msgspec.to_builtins(_fields(config)), Model)
    except msgspec.ValidationError as error:
        raise CannotBuild(f"a model of these sizes: {error}") from None
    if reason := model_problem(model):
        raise CannotBuild(f"this model: {reason}")
    return model


def read(name: str) -> GivenModel:
    config = PublishedConfig(_located(name))
    try:
        model = _model(config)
    except CannotBuild as error:
        raise CannotTest(f"the suite cannot build {error} (in {config.path})") from None
    # SGLang serves a float32 checkpoint in float16.
    dtype: Dtype = (
        "bfloat16"
        if "bfloat16" in (config.values.get("dtype"), config.values.get("torch_dtype"))
        else "float16"
    )
    left_out = {"quantization_config": "quantized base weights", "tie_word_embeddings": "tied embeddings"}
    return GivenModel(model, dtype, tuple(text for key, text in left_out.items() if config.values.get(key)))
