"""A model's config.json as a user hands it over. Only JSON is read, and no code is run."""

from pathlib import Path
from typing import Any, TypeVar

from ..cases.inputs import BadInput, read_json

T = TypeVar("T")
MOST_LAYERS = 512
# The sections of a config that say how the base weights are stored.
WEIGHT_FORMATS = ("quantization_config", "compression_config")


class CannotBuild(Exception):
    """The config is sound, but describes a model that no case can express. The message says what it has."""


class PublishedConfig:
    def __init__(self, path: Path) -> None:
        self.path, self.outer = path, read_json(path, "model config")
        nested = self.outer.get("text_config")
        self.values: dict[str, Any] = self.outer | (nested if isinstance(nested, dict) else {})

    def count(self, *names: str, default: int | None = None, least: int = 1) -> int:
        """The value of the first of these names that the config has."""
        name = next((name for name in names if self.values.get(name) is not None), None)
        if name is None:
            if default is None:
                raise self.lacks(names[0])
            return default
        value = self.values[name]
        if type(value) is not int or not least <= value <= 1 << 20:
            found = f"is {repr(value)[:40]}, not a whole number from {least} to 1,048,576"
            raise BadInput(f"in the model config {self.path}, {name} {found}")
        return value

    def lacks(self, name: str) -> BadInput:
        return BadInput(f"in the model config {self.path}, {name} is missing")

    def depth(self) -> int:
        depth = self.count("num_hidden_layers")
        if depth > MOST_LAYERS:
            raise CannotBuild(f"a model of more than {MOST_LAYERS} layers")
        return depth

    def per_layer(self, name: str, meanings: dict[str, T]) -> list[T]:
        listed = self.values[name]
        if not isinstance(listed, list | str) or not all(str(item) in meanings for item in listed):
            raise CannotBuild(f"a model whose {name} is not made of {', '.join(meanings)}")
        return [meanings[item] for item in listed]


def unquantized(config: dict[str, Any]) -> dict[str, Any]:
    """The config without the format of the base weights, in any section."""
    return {
        key: unquantized(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in WEIGHT_FORMATS
    }
