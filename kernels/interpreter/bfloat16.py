"""Gives Triton's interpreter real bfloat16 arithmetic.

The interpreter stores bfloat16 as uint16 and computes on those raw bits. Here every operation widens to
float32 first, and rounds to nearest even on the way back, as a GPU does.
"""

from typing import Any

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

from ..stand_ins.usage import note
from .bounds import native


def widen(stored: NDArray[Any]) -> NDArray[np.float32]:
    return (stored.astype(np.uint32) << np.uint32(16)).view(np.float32)


def narrow(values: NDArray[Any]) -> NDArray[np.uint16]:
    single = np.ascontiguousarray(values, dtype=np.float32)
    word: Any = single.view(np.uint32)
    rounded = (word + (np.uint32(0x7FFF) + ((word >> np.uint32(16)) & np.uint32(1)))) >> np.uint32(16)
    return np.where(np.isnan(single), np.uint32(0x7FC0), rounded).astype(np.uint16)


def _is_bfloat16(value: Any) -> bool:
    return type(value) is interpreter.TensorHandle and value.dtype.name == "bf16"


def _widened(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    note("bfloat16-arithmetic")
    return interpreter.TensorHandle(widen(value.data), tl.float32)


def _computed_in_float32(method: Any, result_like: int) -> Any:
    def corrected(builder: Any, *args: Any) -> Any:
        if not (_is_bfloat16(args[0]) or _is_bfloat16(args[result_like])):
            return method(builder, *args)
        result = method(builder, *map(_widened, args))
        if result.data.dtype == np.bool_:
            return interpreter.TensorHandle(result.data, tl.int1)
        if _is_bfloat16(args[result_like]):
            return interpreter.TensorHandle(narrow(result.data), tl.bfloat16)
        return result

    return corrected


def install() -> None:
    builder = interpreter.InterpreterBuilder
    stock_cast = builder.cast_impl
    stock_atomic = builder.create_atomic_rmw
    stock_sum = interpreter.ReduceOps.sum

    def cast(self: Any, source: Any, target: Any) -> Any:
        source = _widened(source)
        if target.scalar.name == "bf16":
            return interpreter.TensorHandle(narrow(source.data), tl.bfloat16)
        return stock_cast(self, source, target)

    def total(self: Any, block: Any) -> Any:
        if not _is_bfloat16(block.handle):
            return stock_sum(self, block)
        summed = np.sum(widen(block.handle.data), axis=self.axis, keepdims=self.keep_dims)
        return self.to_tensor(narrow(summed).reshape(summed.shape)[()], tl.bfloat16)

    def atomic(self: Any, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        if not _is_bfloat16(values):
            return stock_atomic(self, operation, pointers, values, mask, *rest)
        # Triton has no other bfloat16 atomic than the sum. Lanes that share an address take turns.
        waiting = mask.data.astype(np.bool_, order="C")
        before = np.zeros_like(values.data)
        while waiting.any():
            lanes = np.flatnonzero(waiting)
            turn = np.zeros_like(waiting)
            turn.ravel()[lanes[np.unique(pointers.data.ravel()[lanes], return_index=True)[1]]] = True
            before = native.load(pointers.data, turn, before, before.dtype)
            native.store(pointers.data, narrow(widen(before) + widen(values.data)), turn)
            waiting &= ~turn
        return interpreter.TensorHandle(before, tl.bfloat16)

    builder.cast_impl, builder.create_atomic_rmw = cast, atomic
    builder.get_bf16 = lambda _, value: interpreter.TensorHandle(narrow(np.array([value])), tl.bfloat16)
    for name, result_like in {
        "binary_op": 0,
        "unary_op": 0,
        "ternary_op": 2,
        "create_fma": 2,
        "create_dot": 2,
    }.items():
        setattr(builder, name, _computed_in_float32(getattr(builder, name), result_like))
    interpreter.ReduceOps.sum = total
