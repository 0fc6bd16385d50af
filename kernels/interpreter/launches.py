"""Watches kernel launches, so that a case can say which it made and an error can name its kernel."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from ..bridge.features import around
from . import bfloat16, bounds, loops, quirks, races

Listener = Callable[[Any, dict[str, Any]], None]
listeners: list[Listener] = []
# Called with an interpreted kernel's name, while its log of accesses is still there.
end_listeners: list[Callable[[str], None]] = []


class KernelError(Exception):
    """A kernel did not run to its end. The cause says why."""

    def __init__(self, kernel: str) -> None:
        super().__init__(kernel)
        self.kernel = kernel


def announce(kernel: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    for listener in listeners:
        listener(kernel, arguments)
    return arguments


def current_program() -> object:
    return getattr(interpreter.interpreter_builder, "grid_idx", None)


def parse_ahead(modules: Iterable[Any]) -> None:
    """Triton parses a kernel on its first launch, and imports more of itself."""
    mangle_type(1)
    for module in modules:
        for kernel in list(vars(module).values()):
            if isinstance(kernel, interpreter.InterpretedFunction):
                kernel.rewrite()


def install() -> None:
    quirks.install()
    bfloat16.install()
    bounds.install()
    loops.install()

    @around(interpreter.InterpretedFunction, "run")
    def run(stock: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        # A size that is a tensor is read here, as by the real launcher. The interpreter's own calls are no GPU's.
        grid = grid if callable(grid) else tuple(map(operator.index, grid))
        try:
            with torch._C.DisableTorchFunction():
                bounds.begin_launch(announce(kernel, args, kwargs))
                stock(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            races.check(kernel.fn.__name__)
            for listener in end_listeners:
                listener(kernel.fn.__name__)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, interpreter.InterpreterError) and cause.__cause__:
                cause = cause.__cause__
            raise KernelError(kernel.fn.__name__) from cause
        finally:
            bounds.end_launch()
