"""Does each program's first steps once: it asks for its id, and reads a few integers that say what its work is.

Most programs of a MoE kernel learn from those that they have none.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from .. import bounds
from ..accesses import log
from .types import key_of

_builder, _semantic = interpreter.interpreter_builder, interpreter.interpreter_semantic
Tensor = tl.tensor


def _by_program_id(stock: Callable[..., Any]) -> Callable[..., Any]:
    ids: dict[int, Any] = {}

    def program_id(axis: Any) -> Any:
        if type(axis) is not int or _semantic.builder is not _builder:
            return stock(axis)
        index = _builder.grid_idx[axis]
        if index not in ids:
            ids[index] = stock(axis)
        return ids[index]

    return program_id


def _until_a_write(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load(*args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.values())
        key = (*(one.serial if type(one) is Tensor else key_of(one) for one in operands), *kwargs)
        if None in key or _semantic.builder is not _builder:
            return stock(*args, **kwargs)
        if known := bounds.unwritten_reads.get(key):
            log.append((_builder.grid_idx, known[1]))
            return known[0]
        logged, result = len(log), stock(*args, **kwargs)
        # Only small tensors of integers are numbered.
        if result.serial is not None and len(log) > logged:
            bounds.remember_read(key, result, log[-1][1])
        return result

    return load


def install() -> None:
    tl.program_id, tl.load = _by_program_id(tl.program_id), _until_a_write(tl.load)
