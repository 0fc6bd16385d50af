"""Reads an adapter's folder: its settings, and the names and shapes of its tensors."""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...cases.inputs import BadInput, read_json
from . import tensor_headers

_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    config: dict[str, Any]
    shapes: tensor_headers.Shapes
    is_pickled: bool
    adds_a_token: bool
    notes: tuple[str, ...]

    def alpha_of(self, module: str) -> float:
        """As PEFT matches a pattern: against the end of the module's path."""
        pattern = self.config.get("alpha_pattern") or {}
        matching = (value for key, value in pattern.items() if re.match(rf"(.*\.)?({key})$", module))
        return float(next(matching, self.config["lora_alpha"]))


def _located(given: Path) -> Path:
    if not given.exists():
        raise BadInput(f"the adapter {given} does not exist")
    folder = given if given.is_dir() else given.parent
    if (folder / _CONFIG).exists():
        return folder
    below = sorted(path.parent for path in folder.glob(f"*/{_CONFIG}"))
    if len(below) > 1:
        names = ", ".join(path.name for path in below[:6])
        raise BadInput(f"{folder} holds {len(below)} adapters ({names}); give one of those folders")
    if not below:
        raise BadInput(f"{folder} holds no {_CONFIG}")
    return below[0]


def _is_scale(value: Any) -> bool:
    return type(value) in (int, float) and 2**-20 <= value <= 1 << 20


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


def read(given: Path, vocab: int) -> AdapterFolder:
    folder = _located(given)
    config = read_json(folder / _CONFIG, "adapter config")
    if reason := _config_problem(config):
        raise BadInput(f"{folder / _CONFIG}: {reason}")
    notes = []
    if folder != given:
        notes.append(f"give SGLang the folder {folder}; it does not look for it")
    if (
        (folder / _CONFIG)
        .read_bytes()
        .startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    ):
        notes.append(
            f"{_CONFIG} starts with a byte-order mark, which SGLang rejects; this is for the file without it"
        )
    added = folder / "added_tokens.json"
    tokens = read_json(added, "list of added tokens") if added.exists() else {}
    adds_a_token = any(isinstance(number, int) and number >= vocab for number in tokens.values())
    paths = tensor_headers.weight_files(folder)
    is_pickled = paths[0].suffix != ".safetensors"
    return AdapterFolder(folder, config, tensor_headers.read(paths), is_pickled, adds_a_token, tuple(notes))
