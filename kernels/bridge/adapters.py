"""Writes adapter directories, and keeps the exception behind a failed load."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ...cases.adapter_files import adapter_config, adapter_name, adapter_tensors, module_names
from ...cases.types import Flaw, Load, ServingCase
from .models import as_tensor

# The manager turns any exception into a message. Telling a refusal from a crash takes the exception.
load_errors: list[BaseException] = []


def keep_load_errors() -> None:
    from sglang.srt.lora.lora_manager import LoRAManager

    stock = LoRAManager.create_lora_update_result

    def create_result(*args: Any, **kwargs: Any) -> Any:
        if error := sys.exception():
            load_errors.append(error)
        return stock(*args, **kwargs)

    LoRAManager.create_lora_update_result = create_result


def target_modules(case: ServingCase) -> set[str] | None:
    if case.server.targets == "listed":
        needed = {name for adapter in case.adapters for name in module_names(case.model, adapter)}
        return set(case.server.listed_targets) or needed
    return {"all"} if case.server.targets == "all" else None


def name_for(load: Load) -> str:
    return adapter_name(load.adapter if load.name_of is None else load.name_of)


def tensors_of(case: ServingCase, index: int) -> dict[str, torch.Tensor]:
    dtype = "float32" if case.adapters[index].stored_as_float32 else case.server.dtype
    return {
        key: as_tensor(values, dtype) for key, values in adapter_tensors(case, index, stored=True).items()
    }


def config_of(case: ServingCase, index: int, flaw: Flaw | None) -> dict[str, Any]:
    config = adapter_config(case.model, case.adapters[index])
    if flaw == "rank-too-large":
        config["r"] = case.server.max_rank + 1
    if flaw == "dora":
        config["use_dora"] = True
    return config


def write(case: ServingCase, index: int, folder: Path, flaw: Flaw | None = None) -> None:
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config_of(case, index, flaw)))
    if flaw == "added-tokens" or case.adapters[index].adds_a_token:
        (folder / "added_tokens.json").write_text(json.dumps({"<new>": case.model.vocab}))
    if flaw == "missing-file":
        return
    if case.adapters[index].source == "bin":
        torch.save(tensors_of(case, index), folder / "adapter_model.bin")
    else:
        save_file(tensors_of(case, index), folder / "adapter_model.safetensors")
