"""Pairs recipes with the quantization methods that a target registers."""

import json
import random
import tomllib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cases import recipes
from ...cases.recipes import Recipe
from ...models.registry import FAMILIES, SIMPLEST_MOE

_LAUNCHES = Path(recipes.__file__).with_name("quantization_methods.toml")
# Its attention has dense layers, and all else is experts.
_USUAL_MODEL = FAMILIES[SIMPLEST_MOE].architectures[0]


def launches(
    registered: dict[str, str], changed: Collection[str], seed: str
) -> list[tuple[str, dict[str, Any]]]:
    """Each way to launch each method. `registered` gives its module's name, and those in `changed` files come first."""
    table = tomllib.loads(_LAUNCHES.read_text())
    # Some methods are registered on a GPU only.
    every = [
        (name, one) for name in sorted(registered.keys() | table.keys()) for one in table.get(name, [{}])
    ]
    random.Random(seed).shuffle(every)
    return sorted(every, key=lambda one: not any(registered.get(one[0], one[0]) in file for file in changed))


def pairs(
    drawn: Iterable[Recipe], order: Iterable[tuple[str, dict[str, Any]]]
) -> Iterator[tuple[str, Recipe]]:
    for (method, launch), recipe in zip(order, drawn, strict=False):
        config = json.dumps(launch["config"]) if "config" in launch else None
        own = replace(recipe, quantization=method, quantization_config=config, **launch.get("recipe", {}))
        yield launch.get("architecture", _USUAL_MODEL), own
