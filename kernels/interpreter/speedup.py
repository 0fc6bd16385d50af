"""Makes Triton's interpreter fast, without changing a bit of what it computes.

Each `tl` operation spends most of its time on types: promotion, broadcasting, validation. That work
depends only on the operands' types and on constants, and it ends in a few calls to the builder, which
does the NumPy work. So the first time an operation meets a set of types, it runs as usual while those
builder calls are recorded. From then on they are replayed.

This leans on private API. The runner installs it only on the Triton releases that it lists.
"""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor")
_TENSOR_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")),
    "to",
)
_FUNCTIONS = ("load", "store", "atomic_add", "where", "dot", "arange", "full", "zeros", "cdiv", "minimum", "maximum")
_FUNCTIONS += ("program_id", "num_programs", "cast")
# Builder calls whose result is not fixed by their arguments. All others on constants are made once.
_IMPURE = ("load", "store", "atomic", "program")

Handle = interpreter.TensorHandle
Tensor = tl.tensor
_builder = interpreter.interpreter_builder
_semantic = interpreter.interpreter_semantic
_new = object.__new__


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is Tensor:
        return value.type.name
    if kind is tl.constexpr:
        return kind, _key(value.value)
    if kind is tuple or kind is list:
        return tuple(map(_key, value))
    if isinstance(value, tl.dtype):
        return kind, value.name
    if kind is slice:
        return kind, value.start, value.stop, value.step
    return kind, value


class _Recorder:
    """Takes the builder's place for one operation, and writes the calls down as Python source."""

    def __init__(self, operands: list[Any]) -> None:
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {"new": _new, "Tensor": Tensor}
        self.variables: dict[int, str] = {}
        self.alive: list[Any] = []
        # The same tensor twice would tie two operands together in the replay.
        self.replayable = True
        for position, operand in enumerate(operands):
            if type(operand) is Tensor:
                self.replayable &= id(operand.handle) not in self.variables
                self.variables[id(operand.handle)] = f"operand{position}.handle"

    def source_of(self, value: Any) -> str:
        if id(value) in self.variables:
            return self.variables[id(value)]
        name = f"constant{len(self.scope)}"
        self.scope[name] = value
        return name

    def __getattr__(self, name: str) -> Any:
        member = getattr(_builder, name)
        if not name.startswith("create_"):
            return member

        def recorded(*args: Any) -> Any:
            result = member(*args)
            if any(id(arg) in self.variables for arg in args) or any(word in name for word in _IMPURE):
                variable = f"value{len(self.lines)}"
                self.lines.append(f"{variable} = {self.source_of(member)}({', '.join(map(self.source_of, args))})")
                if result is not None:
                    self.variables[id(result)] = variable
                    self.alive.append(result)
            return result

        return recorded

    def replay(self, count: int, result: Any) -> Callable[..., Any]:
        body = [
            *self.lines,
            "result = new(Tensor)",
            f"result.__dict__ = fields = {self.source_of(vars(result).copy())}.copy()",
            f"fields['handle'] = {self.source_of(result.handle)}",
            "return result",
        ]
        parameters = ", ".join(f"operand{position}" for position in range(count))
        exec("\n    ".join([f"def replay({parameters}):", *body]), self.scope)
        replay: Callable[..., Any] = self.scope["replay"]
        return replay


def _replayed(stock: Callable[..., Any], name: str) -> Callable[..., Any]:
    replays: dict[Any, Callable[..., Any]] = {}

    def record(key: Any, args: Any, kwargs: Any) -> Any:
        operands = [*args, *kwargs.values()]
        recorder = _Recorder(operands)
        _semantic.builder = recorder
        try:
            result = stock(*args, **kwargs)
        finally:
            _semantic.builder = _builder
        # Triton picks its builder call by the value of a load's `other`, if that is a tensor.
        by_value = name == "load" and type(args[2] if len(args) > 2 else kwargs.get("other")) is Tensor
        if type(result) is Tensor and recorder.replayable and not by_value:
            replays[key] = recorder.replay(len(operands), result)
        return result

    def general(*args: Any, **kwargs: Any) -> Any:
        if _semantic.builder is not _builder:
            return stock(*args, **kwargs)
        operands = (*args, *kwargs.values())
        key = (*map(_key, operands), *kwargs)
        replay = replays.get(key)
        return replay(*operands) if replay else record(key, args, kwargs)

    def binary(left: Any, right: Any, **kwargs: Any) -> Any:
        if kwargs or _semantic.builder is not _builder:
            return stock(left, right, **kwargs)
        key = (left.type.name, right.type.name if type(right) is Tensor else _key(right))
        replay = replays.get(key)
        return replay(left, right) if replay else record(key, (left, right), {})

    return binary if name.startswith("__") and name not in ("__neg__", "__invert__") else general


def _patch_language_once() -> None:
    """Stock Triton patches all of `tl` on every launch, and again for every helper that a kernel calls."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    nothing_to_restore = interpreter._LangPatchScope()
    interpreter._patch_lang = lambda _: nothing_to_restore


def _trim_builder() -> None:
    # The sanitizer's verdicts are only read with debug=True, which the interpreter never sets.
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
    numpy_type, by_name = interpreter._get_np_dtype, dict[str, Any]()
    interpreter._get_np_dtype = lambda kind: by_name.get(kind.name) or by_name.setdefault(kind.name, numpy_type(kind))

    def make_handle(handle: Any, data: Any, dtype: Any) -> None:
        handle.data, handle.dtype, handle.attr = data, dtype, {}

    Handle.__init__ = make_handle


def _trim_launches() -> None:
    executor = interpreter.GridExecutor
    # The tensors are on the CPU already, so there is nothing to copy there and back.
    executor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    convert = interpreter._implicit_cvt
    convert_integer = functools.lru_cache(maxsize=4096, typed=True)(convert)
    interpreter._implicit_cvt = lambda value: convert_integer(value) if type(value) is int else convert(value)


def install() -> None:
    _patch_language_once()
    _trim_builder()
    _trim_launches()
    for name in _TENSOR_METHODS:
        setattr(Tensor, name, _replayed(getattr(Tensor, name), name))
    for name in _FUNCTIONS:
        setattr(tl, name, _replayed(getattr(tl, name), name))
