"""Does each operation's type bookkeeping once.

A `tl` operation spends most of its time on promotion, broadcasting and validation. That depends only on the
operands' types and on constants, and it ends in a few calls to the builder, which does the NumPy work. The
first time an operation meets a set of types, those calls are recorded. From then on they are replayed.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

# Builder calls whose result is not fixed by their arguments. All others on constants are made once.
_IMPURE = ("load", "store", "atomic", "program")

Tensor = tl.tensor
_builder = interpreter.interpreter_builder
_semantic = interpreter.interpreter_semantic
_new = object.__new__


def is_binary(name: str) -> bool:
    return name.startswith("__") and name not in ("__neg__", "__invert__")


def key_of(value: Any) -> Any:
    kind = type(value)
    if kind is Tensor:
        return value.type.name
    if kind is tl.constexpr:
        return kind, key_of(value.value)
    if kind is tuple or kind is list:
        return tuple(map(key_of, value))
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
                self.lines.append(
                    f"{variable} = {self.source_of(member)}({', '.join(map(self.source_of, args))})"
                )
                if result is not None:
                    self.variables[id(result)] = variable
                    self.alive.append(result)
            return result

        return recorded

    def replay(self, count: int, result: Any) -> Callable[..., Any]:
        body = [
            *self.lines,
            "result = new(Tensor)",
            f"result.__dict__ = fields = {self.source_of(vars(result) | {'serial': None})}.copy()",
            f"fields['handle'] = {self.source_of(result.handle)}",
            "return result",
        ]
        parameters = ", ".join(f"operand{position}" for position in range(count))
        exec("\n    ".join([f"def replay({parameters}):", *body]), self.scope)
        replay: Callable[..., Any] = self.scope["replay"]
        return replay


def replayed(stock: Callable[..., Any], name: str) -> Callable[..., Any]:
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
        key = (*map(key_of, operands), *kwargs)
        replay = replays.get(key)
        return replay(*operands) if replay else record(key, args, kwargs)

    def binary(left: Any, right: Any, **kwargs: Any) -> Any:
        if kwargs or _semantic.builder is not _builder:
            return stock(left, right, **kwargs)
        key = (left.type.name, right.type.name if type(right) is Tensor else key_of(right))
        replay = replays.get(key)
        return replay(left, right) if replay else record(key, (left, right), {})

    return binary if is_binary(name) else general
