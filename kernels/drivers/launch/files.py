"""Writes an architecture case's model and adapters, and registers SGLang's class for the model."""

import importlib
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from ....cases import launches
from ....cases.adapter_files import adapter_name
from ....cases.types import ArchitectureCase
from ....models import served
from ....models.family import Config
from ....models.published import unquantized
from ...bridge.features import need


def write_model(case: ArchitectureCase, folder: Path, as_given: bool = False) -> str:
    """`as_given` keeps the weights' format in the config, for SGLang to resolve its flags by."""
    config, path = launches.parsed(case.config), folder / ("given" if as_given else "model")
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config if as_given else unquantized(config)))
    if case.checkpoint:
        tensors = launches.values_of(case.seed, case.checkpoint)
        save_file({key: torch.tensor(values) for key, values in tensors}, path / "model.safetensors")
    return str(path)


def adapter_tensors(case: ArchitectureCase, index: int) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(values) for key, values in launches.adapter_values(case, index).items()}


def adapter_folder(case: ArchitectureCase, folder: Path, index: int) -> str:
    path, adapter = folder / adapter_name(index), case.adapters[index]
    if not path.exists():
        path.mkdir()
        (path / "adapter_config.json").write_text(adapter.config, adapter.encoding)
        if adapter.adds_a_token:
            (path / "added_tokens.json").write_text(
                json.dumps({"<new>": launches.text_config(case)["vocab_size"]})
            )
        tensors = {} if case.kind.allocates_only else adapter_tensors(case, index)
        if adapter.is_pickled:
            torch.save(tensors, path / "adapter_model.bin")
        else:
            save_file(tensors, path / "adapter_model.safetensors")
    return str(path)


def register_model(config: Config, implementation: str | None, root: Path) -> None:
    """Importing all of SGLang's models would take longer than the case."""
    classes = served.entry_classes(root)
    names = [*config["architectures"], *((config.get("text_config") or {}).get("architectures") or ())]
    wanted = {classes.get(name, served.FALLBACK) for name in names}
    if implementation == served.FALLBACK:
        wanted.add(served.FALLBACK)
    registry = need("ModelRegistry", "sglang.srt.models.registry")
    for name in sorted(wanted):
        entry = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
        registry.models.update(
            {kind.__name__: kind for kind in (entry if isinstance(entry, list) else [entry])}
        )
