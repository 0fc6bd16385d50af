"""Keeps the exception behind a failed load."""

import sys
from typing import Any

from .features import around

# The manager turns any exception into a message. Telling a refusal from a crash takes the exception.
kept: list[BaseException] = []


def keep() -> None:
    from sglang.srt.lora.lora_manager import LoRAManager

    @around(LoRAManager, "create_lora_update_result")
    def create_result(stock: Any, *args: Any, **kwargs: Any) -> Any:
        if error := sys.exception():
            kept.append(error)
        return stock(*args, **kwargs)
