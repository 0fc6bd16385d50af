"""Does each piece of index arithmetic once.

The programs of a launch compute mostly the same offsets, masks and pointers. A small integer tensor gets a
serial number for its value, and an operation on numbered tensors is looked up by their numbers.
"""

import itertools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from .types import is_binary, key_of

# Larger tensors take longer to number than to compute with.
_LARGEST_NUMBERED = 128
# Everything is forgotten once it takes about this many bytes.
_ROOM = 24 << 20
_ENTRY = 1024

Tensor = tl.tensor
_semantic, _builder = interpreter.interpreter_semantic, interpreter.interpreter_builder
_serials = itertools.count()
_by_value: dict[Any, Any] = {}
_tables = [_by_value]
_used = 0


def _keep(table: dict[Any, Any], key: Any, tensor: Any) -> Any:
    global _used
    _used += _ENTRY + tensor.handle.data.nbytes
    if _used > _ROOM:
        _used = 0
        for full in _tables:
            full.clear()
    if tensor.serial is None:
        tensor.serial = next(_serials)
    table[key] = tensor
    return tensor


def numbered(tensor: Any) -> Any:
    """The one tensor that stands for this value, if it is a small one of integers, booleans or pointers."""
    if type(tensor) is not Tensor or tensor.serial is not None:
        return tensor
    data = tensor.handle.data
    if data.size > _LARGEST_NUMBERED or data.dtype.kind == "f" or tensor.dtype.name == "bf16":
        return tensor
    key = (tensor.type.name, tensor.handle.dtype.name, data.dtype.char, data.shape, data.tobytes())
    found = _by_value.get(key)
    return _keep(_by_value, key, tensor) if found is None else found


def numbering(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps an operation that reads memory or the program's id."""
    return lambda *args, **kwargs: numbered(operation(*args, **kwargs))


def _identity(value: Any) -> Any:
    return value.serial if type(value) is Tensor else key_of(value)


def remembered(operation: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Wraps an operation whose result depends on its operands alone."""
    results: dict[Any, Any] = {}
    _tables.append(results)

    def computed(key: Any, result: Any) -> Any:
        # An integer becomes a pointer to whichever tensor this launch has at that address.
        to_pointer = name in ("to", "cast") and result.dtype.is_ptr()
        if type(result) is not Tensor or to_pointer or result.dtype.is_floating():
            return numbered(result)
        return _keep(results, key, numbered(result))

    def general(*args: Any, **kwargs: Any) -> Any:
        key = (*map(_identity, args), *map(_identity, kwargs.values()), *kwargs)
        if None in key or _semantic.builder is not _builder:
            return operation(*args, **kwargs)
        result = results.get(key)
        return computed(key, operation(*args, **kwargs)) if result is None else result

    def binary(left: Any, right: Any, **kwargs: Any) -> Any:
        # While types are being recorded, every builder call must really be made.
        if kwargs or left.serial is None or _semantic.builder is not _builder:
            return operation(left, right, **kwargs)
        kind = type(right)
        other = right.serial if kind is Tensor else (kind, right) if kind is int else key_of(right)
        if other is None:
            return operation(left, right)
        result = results.get((left.serial, other))
        return computed((left.serial, other), operation(left, right)) if result is None else result

    return binary if is_binary(name) else general


def install() -> None:
    Tensor.serial = None
