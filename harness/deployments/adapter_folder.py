"""Reads an adapter's folder: its settings, and the names and shapes of its tensors."""

import dataclasses
import filecmp
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...cases.folders import ADAPTER_CONFIG
from ...cases.inputs import BadInput, read_json
from . import hub, secrets, tensor_headers


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    config: dict[str, Any]
    shapes: tensor_headers.Shapes
    files: tuple[Path, ...]
    # Of its config.
    encoding: str
    added_tokens: tuple[int, ...]
    notes: tuple[str, ...]
    hub_id: str | None = None

    @property
    def is_pickled(self) -> bool:
        return self.files[0].suffix != ".safetensors"

    def is_at(self, path: str) -> bool:
        return path == self.hub_id or self.path.resolve() == Path(path).resolve()


@dataclass(frozen=True)
class OtherWeights:
    """What SGLang loads from an adapter's folder that is not the adapter."""

    file: str
    shapes: tensor_headers.Shapes
    # An index makes SGLang pass the adapter's own file by.
    is_indexed: bool


def _located(given: Path) -> Path:
    if not given.exists():
        raise BadInput(f"the adapter {given} does not exist")
    folder = given if given.is_dir() else given.parent
    if (folder / ADAPTER_CONFIG).exists():
        return folder
    below = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_CONFIG}"))
    if len(below) > 1:
        names = ", ".join(path.name for path in below[:6])
        raise BadInput(f"{folder} holds {len(below)} adapters ({names}); give one of those folders")
    if not below:
        raise BadInput(f"{folder} holds no {ADAPTER_CONFIG}")
    return below[0]


def _is_scale(value: Any) -> bool:
    return type(value) in (int, float) and 2**-20 <= value <= 1 << 20


def _holds_counts(value: Any, depth: int) -> bool:
    if not depth:
        return type(value) is int and value >= 0
    is_list = isinstance(value, list) and len(value) <= 1024
    return is_list and all(_holds_counts(one, depth - 1) and (depth == 1 or len(one) == 2) for one in value)


def _config_problem(config: dict[str, Any]) -> str | None:
    if str(config.get("peft_type")).upper() != "LORA":
        return f"peft_type is {str(config.get('peft_type'))[:40]}, and SGLang serves LORA alone"
    if type(config.get("r")) is not int or not 1 <= config["r"] <= 1024:
        return "r must be a whole number from 1 to 1,024"
    if not _is_scale(config.get("lora_alpha")):
        return "lora_alpha must be a positive number, up to 1,048,576"
    targets = config.get("target_modules", False)
    is_list = isinstance(targets, list) and all(isinstance(name, str) for name in targets)
    if not (is_list or isinstance(targets, str | None)):
        return "target_modules must be there, as a list of names or a string"
    for name, depth in (("alora_invocation_tokens", 1), ("layer_replication", 2)):
        if config.get(name) and not _holds_counts(config[name], depth):
            return f"{name} must be a list of {'pairs of ' if depth == 2 else ''}whole numbers"
    for name in ("rank_pattern", "alpha_pattern"):
        pattern = config.get(name) or {}
        if not isinstance(pattern, dict) or not all(map(_is_scale, pattern.values())):
            return f"{name} must map module names to positive numbers"
        try:
            for key in pattern:
                re.compile(rf"(.*\.)?({key})$")
        except re.error as error:
            return f"a key of {name} is not a regular expression: {error}"
    return None


def read(given: Path) -> AdapterFolder:
    folder = _located(given)
    config = read_json(folder / ADAPTER_CONFIG, "adapter config")
    if reason := _config_problem(config):
        raise BadInput(f"{folder / ADAPTER_CONFIG}: {reason}")
    notes = [] if folder == given else [f"give SGLang the folder {folder}; it does not look for it"]
    encoding = json.detect_encoding((folder / ADAPTER_CONFIG).read_bytes())
    if encoding != "utf-8":
        notes.append(f"{ADAPTER_CONFIG} starts with a byte-order mark; save it as plain UTF-8")
    added = folder / "added_tokens.json"
    tokens = read_json(added, "list of added tokens") if added.exists() else {}
    numbers = tuple(number for number in tokens.values() if isinstance(number, int))
    files = tuple(tensor_headers.own_files(folder))
    shapes = tensor_headers.read(files)
    return AdapterFolder(folder, secrets.hidden(config), shapes, files, encoding, numbers, tuple(notes))


def as_named(name: str, **hub_options: str) -> AdapterFolder:
    """Reads an adapter as --lora-paths names it: by a Hugging Face id, or by its very folder."""
    path = Path(name)
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        # SGLang fetches every file of the first format that the repository has.
        path = hub.fetched(name, ["*.json", "*.safetensors"], "adapter", **hub_options)
        if not any(path.glob("*.safetensors")):
            path = hub.fetched(name, ["*.bin", "*.pt"], "adapter", **hub_options)
    folder = read(path)
    if folder.path != path:
        raise BadInput(f"--lora-paths names {path}, and SGLang needs the folder {folder.path}")
    return folder if path == Path(name) else dataclasses.replace(folder, hub_id=name)


def other_weights(folder: AdapterFolder, loaded: list[Path]) -> OtherWeights | None:
    """`loaded` has the files that SGLang takes from the folder. A copy of the adapter's own changes nothing."""
    others = [path for path in loaded if path not in folder.files]
    passes_it_by = not set(folder.files) <= set(loaded)
    if not passes_it_by:
        others = [path for path in others if not filecmp.cmp(path, folder.files[0], shallow=False)]
    if not others:
        return None
    # The last file wins where two have the same key.
    last = others[-1]
    name = re.sub(r"^\W|[^\w .()-]", "_", last.stem, flags=re.ASCII)[:100] + last.suffix
    return OtherWeights(name, tensor_headers.read(others), passes_it_by and not folder.is_pickled)
