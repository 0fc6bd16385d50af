"""Has SGLang's own code read a launch's files, since releases differ in what they take from them."""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import PretrainedConfig

from .features import need, need_module


def weight_files(folder: str) -> list[str]:
    """The files that SGLang loads from an adapter's folder."""
    loaders = need_module("sglang.srt.model_loader.loader")
    loader = loaders.DefaultModelLoader(need("LoadConfig", "sglang.srt.configs.load_config")())
    # Without a server there is no checksum to verify.
    no_server = {
        name: lambda: None for name in ("get_server_args", "get_global_server_args") if name in vars(loaders)
    }
    with mock.patch.dict(vars(loaders), no_server):
        return sorted(loader._prepare_weights(folder, None, True)[1])


def read_config(config: dict[str, Any], **options: Any) -> Any:
    """Reads config.json as the server does, since SGLang has its own class for some families."""
    get_config = need("get_config", "sglang.srt.hf_transformers", "sglang.srt.utils.hf_transformers_utils")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return get_config(folder, trust_remote_code=False, **options)


def overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """The config as --json-model-override-args leaves it."""
    before, after = (read_config(config, model_override_args=given) for given in ({}, overrides))
    changed = dict(overrides)
    for key in (key for key, value in overrides.items() if isinstance(value, dict)):
        section = getattr(after, key)
        if isinstance(section, PretrainedConfig):
            changed[key] = (config.get(key) or {}) | {name: getattr(section, name) for name in overrides[key]}
        elif isinstance(getattr(before, key, None), PretrainedConfig):
            raise ValueError(f"this release puts a plain dict in the place of the whole {key}")
        else:
            changed[key] = section
    return config | changed


def quantization_methods() -> dict[str, str]:
    methods = need("QUANTIZATION_METHODS", "sglang.srt.layers.quantization")
    return {name: kind.__module__.rpartition(".")[2] for name, kind in methods.items()}
