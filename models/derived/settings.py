"""What PEFT makes of an adapter's config."""

import dataclasses
import json
import math
import re
from typing import Any
from unittest import mock

import peft
from peft.utils.other import get_pattern_key

from ..family import Config
from ..projections import PREFIX
from . import configs
from .anatomy import Anatomy
from .matching import Placement, Shape

_FIELDS = {field.name for field in dataclasses.fields(peft.LoraConfig)}

# They choose what is adapted or how it is trained, or their effect can be written into the matrices.
_WITHIN_PLAIN_LORA = re.compile(
    r"r|lora_(alpha|dropout)|(rank|alpha|layers)_pattern|use_rslora|target_\w+|exclude_modules|layers_to_transform"
    r"|peft_\w+|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode|fan_in_fan_out"
    r"|megatron_\w+|eva_config|runtime_config|qalora_group_size|ensure_weight_tying"
)
# Other ways to initialise an adapter change the base weights too.
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def beyond_plain_lora(config: Config) -> list[str]:
    """The settings with which an adapter does more than add `scale * B @ A` to the base weights."""
    return [
        f"{name}={json.dumps(value)[:60]}"
        for name, value in config.items()
        if value and name in _FIELDS and not _WITHIN_PLAIN_LORA.fullmatch(name)
        if value not in _PLAIN_VALUES.get(name, ())
    ]


def unknown(config: Config) -> list[str]:
    return sorted(name for name, value in config.items() if value and name not in _FIELDS)


def as_object(config: Config) -> Any:
    return peft.LoraConfig(**{name: value for name, value in config.items() if name in _FIELDS})


def adapted(model: Any, config: Config, **options: Any) -> Any:
    """Adapts just the modules that the config names. For some models, PEFT would take an MLP's for the experts'."""
    with mock.patch.object(model.config, "model_type", "as it is built"):
        return peft.get_peft_model(model, as_object(config), **options)


def path_for_patterns(module: str, placement: Placement) -> str:
    return placement.matrix.path if placement.form in ("whole", "folded") else module.removeprefix(PREFIX)


def rank_and_alpha(config: Config, path: str) -> tuple[int, float]:
    def value(pattern: str, default: str) -> Any:
        overrides = config.get(pattern) or {}
        return overrides.get(get_pattern_key(overrides.keys(), path), config[default])

    return value("rank_pattern", "r"), value("alpha_pattern", "lora_alpha")


def scale(config: Config, path: str) -> float:
    rank, alpha = rank_and_alpha(config, path)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def written_by_peft(anatomy: Anatomy, asked: Config) -> tuple[Config, dict[str, Shape]]:
    """The config and the tensors' shapes that PEFT saves, for a LoraConfig of these arguments."""
    with configs.asking_transformers("take this adapter from PEFT"):
        model = adapted(anatomy.on_meta(), asked, low_cpu_mem_usage=True)
        state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        saved = model.peft_config["default"].to_dict()
    config = {
        name: sorted(value) if isinstance(value, set) else getattr(value, "value", value)
        for name, value in saved.items()
        if value and name != "peft_version"
    }
    return {"target_modules": []} | config, {key: tuple(value.shape) for key, value in state.items()}
