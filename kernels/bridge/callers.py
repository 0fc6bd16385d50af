"""Says whose code has called into torch, or into a stand-in for it."""

import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ...cases.lora_code import is_lora_module

# These only pass a call along.
_IN_BETWEEN = (
    *("torch.", "triton.", "contextlib"),
    *(f"lora_conformance.kernels.stand_ins.{name}" for name in ("cpu", "streams", "operators", "ranks")),
    *(f"lora_conformance.kernels.{name}" for name in ("bridge.features", "interpreter.launches")),
)


class Caller(NamedTuple):
    module: str
    function: str
    file: str
    line: int

    @property
    def is_sglang(self) -> bool:
        return self.module.startswith("sglang.")

    @property
    def is_lora(self) -> bool:
        return _is_lora(self.module)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@functools.cache
def _is_lora(module: str) -> bool:
    return module.startswith("sglang.") and is_lora_module(module)


def caller() -> Caller:
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(_IN_BETWEEN) and frame.f_back:
        frame = frame.f_back
    return Caller(module, frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno)
