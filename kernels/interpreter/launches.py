"""Watches kernel launches, so that a case can say which it made and an error can name its kernel."""

from collections.abc import Callable, Iterable
from typing import Any

from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from ..bridge.features import around
from . import bfloat16, bounds, loops, quirks

Listener = Callable[[Any, dict[str, Any]], None]
listeners: list[Listener] = []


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
    def run(stock: Any, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        bounds.begin_launch(announce(kernel, args, kwargs))
        try:
            return stock(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, interpreter.InterpreterError) and cause.__cause__:
                cause = cause.__cause__
            raise KernelError(kernel.fn.__name__) from cause
        finally:
            bounds.end_launch()
