"""Keeps the exception behind a failed load."""

import sys
from typing import Any

# The manager turns any exception into a message. Telling a refusal from a crash takes the exception.
kept: list[BaseException] = []


def keep() -> None:
    from sglang.srt.lora.lora_manager import LoRAManager

    stock = LoRAManager.create_lora_update_result

    def create_result(*args: Any, **kwargs: Any) -> Any:
        if error := sys.exception():
            kept.append(error)
        return stock(*args, **kwargs)

    LoRAManager.create_lora_update_result = create_result
