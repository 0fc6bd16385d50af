"""Has SGLang look its tuned tile sizes up for a named card, on any device."""

import functools
import sys
from typing import Any

from ..bridge.features import modules_named, need, replace_everywhere
from .usage import note

# A case's name for the device that it runs on.
OWN = "cpu"
card = OWN


@functools.lru_cache(maxsize=1)
def _caches(_modules_imported: int) -> list[Any]:
    return [
        value
        for module in (*modules_named("fused_moe_triton_config"), *modules_named("lora_tuning_config"))
        for value in vars(module).values()
        if getattr(value, "__module__", None) == module.__name__ and hasattr(value, "cache_clear")
    ]


def use_those_of(name: str) -> None:
    """SGLang remembers what it has looked up."""
    global card
    if name != card:
        card = name
        for remembering in _caches(len(sys.modules)):
            remembering.cache_clear()


def install(device: str) -> None:
    stock = need("get_device_name", "sglang.srt.utils")

    def get_device_name(*args: Any, **kwargs: Any) -> Any:
        if device == "cuda" and card == OWN:
            return stock(*args, **kwargs)
        note("device-queries")
        return card

    replace_everywhere({stock: get_device_name})
