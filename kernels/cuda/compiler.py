"""Writes a launch down as a specialisation, and compiles one for a GPU that need not be there."""

import functools
import importlib
import inspect
import json
import traceback
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from ...cases.observations import Locus, Stop

_OPTIONS = ("num_warps", "num_stages")


@functools.cache
def _parameters(function: Any) -> list[tuple[str, bool, Any]]:
    return [
        (name, "constexpr" in str(parameter.annotation), parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, tl.constexpr):
        return _plain(value.value)
    if isinstance(value, tl.dtype):
        return {"dtype": value.name}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _restored(value: Any) -> Any:
    if isinstance(value, dict):
        return tl.dtype(value["dtype"])
    return tuple(map(_restored, value)) if isinstance(value, list) else value


@functools.cache
def _pointer_type(dtype: torch.dtype) -> str:
    return str(mangle_type(torch.empty(0, dtype=dtype)))


def specialisation(kernel: Any, arguments: dict[str, Any]) -> str:
    signature, constants = {}, {}
    for name, is_constant, default in _parameters(kernel.fn):
        value = arguments.get(name, default)
        if is_constant or value is None:
            signature[name], constants[name] = "constexpr", _plain(value)
        else:
            signature[name] = (
                _pointer_type(value.dtype) if isinstance(value, torch.Tensor) else mangle_type(value)
            )
    options = {name: arguments[name] for name in _OPTIONS if name in arguments}
    names = {"kernel": kernel.fn.__name__, "module": kernel.fn.__module__}
    return json.dumps(
        names | {"signature": signature, "constants": constants, "options": options}, default=str
    )


def _target(architecture: str) -> Any:
    if architecture.startswith("sm"):
        return GPUTarget("cuda", int(architecture[2:]), 32)
    return GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)


def complaint(error: BaseException) -> str:
    """Triton's message is a source listing. The reason is the last line of the innermost one."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:300]}"


def compile_one(record_text: str, architecture: str) -> Stop | None:
    record = json.loads(record_text)
    name = record["kernel"]
    try:
        kernel = getattr(importlib.import_module(record["module"]), name)
        # Autotuners and heuristics wrap the function, and have already chosen their constants.
        while not isinstance(kernel, triton.JITFunction):
            kernel = kernel.fn
        constants = {key: _restored(value) for key, value in record["constants"].items()}
        signature = {key: _restored(value) for key, value in record["signature"].items()}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        triton.compile(source, target=_target(architecture), options=record["options"])
    except triton.CompilationError as error:
        message = f"{name} for {architecture}: {complaint(error)}"
        return Stop("does-not-compile", message, locus=Locus(kernel=name), trace=traceback.format_exc())
    except Exception as error:
        message = f"cannot compile {name} for {architecture}: {complaint(error)}"
        return Stop("error", message, locus=Locus(kernel=name), trace=traceback.format_exc())
    return None
