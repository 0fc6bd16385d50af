"""Writes an architecture case's model and adapters, and registers SGLang's class for the model."""

import importlib
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from ....cases import launches
from ....cases.adapter_files import adapter_name
from ....cases.types import ArchitectureCase, SavedAdapter
from ....models import served
from ....models.family import Config
from ....models.published import unquantized
from ...bridge.features import need


def write_model(case: ArchitectureCase, folder: Path) -> str:
    """A twin that serves has plain weights. A start-up has none, and keeps their true format."""
    config, path = launches.parsed(case.config), folder / "model"
    path.mkdir(exist_ok=True)
    (path / "config.json").write_text(json.dumps(config if case.kind.allocates_only else unquantized(config)))
    for name, text in case.model_files:
        (path / name).write_text(text)
    if case.checkpoint:
        tensors = launches.values_of(case.seed, case.checkpoint)
        save_file({key: torch.tensor(values) for key, values in tensors}, path / "model.safetensors")
    return str(path)


def adapter_tensors(case: ArchitectureCase, index: int) -> dict[str, torch.Tensor]:
    return {key: torch.tensor(values) for key, values in launches.adapter_values(case, index).items()}


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    if path.suffix == ".safetensors":
        save_file(tensors, path)
    else:
        torch.save(tensors, path)


def own_file(adapter: SavedAdapter) -> str:
    return "adapter_model.bin" if adapter.is_pickled else "adapter_model.safetensors"


def name_of(case: ArchitectureCase, index: int) -> str:
    name = case.adapters[index].name
    return adapter_name(index) if name is None else name


def adapter_folder(case: ArchitectureCase, folder: Path, index: int) -> str:
    path, adapter = folder / adapter_name(index), case.adapters[index]
    if not path.exists():
        path.mkdir()
        (path / "adapter_config.json").write_text(adapter.config, adapter.encoding)
        if adapter.adds_a_token:
            (path / "added_tokens.json").write_text(
                json.dumps({"<new>": launches.text_config(case)["vocab_size"]})
            )
        has_values = not case.kind.allocates_only
        if other := adapter.other_file:
            values = launches.values_of(case.seed, other.tensors if has_values else ())
            _save({key: torch.tensor(one) for key, one in values}, path / other.name)
            if other.is_indexed:
                (path / "model.safetensors.index.json").write_text(
                    json.dumps({"weight_map": {"": other.name}})
                )
        _save(adapter_tensors(case, index) if has_values else {}, path / own_file(adapter))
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
