"""Makes Triton's interpreter fast, without changing a bit of what it computes.

`types`, `values`, `memory` and `reads` each remove one cost, and this file trims what a launch and a builder call
repeat. All of it leans on private API, so the runner installs it only on the Tritons in `releases.py`.
"""

import dataclasses
import functools
import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from . import memory, reads, types, values

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor")
_TENSOR_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "invert", "getitem")),
    "to",
)
_PURE_FUNCTIONS = ("where", "arange", "full", "zeros", "cdiv", "minimum", "maximum", "cast")
_READING_FUNCTIONS = ("load", "program_id", "num_programs")
_OTHER_FUNCTIONS = ("store", "atomic_add", "dot")

Handle = interpreter.TensorHandle


def _patch_language_once() -> None:
    """Stock Triton patches all of `tl` on every launch, and again for every helper that a kernel calls."""
    # Before 3.7 each patched function gets a semantic of its own. Recording swaps the builder of only one.
    interpreter.TritonSemantic = lambda _: interpreter.interpreter_semantic
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    nothing_to_restore = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda _: nothing_to_restore


def _trim_builder() -> None:
    builder = interpreter.interpreter_builder
    # The sanitizer's verdicts are only read with debug=True, which the interpreter never sets.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_type, by_name = interpreter._get_np_dtype, dict[str, Any]()
    interpreter._get_np_dtype = lambda kind: (
        by_name.get(kind.name) or by_name.setdefault(kind.name, numpy_type(kind))
    )

    def make_handle(handle: Any, data: Any, dtype: Any) -> None:
        handle.data, handle.dtype, handle.attr = data, dtype, {}

    def broadcast(source: Any, shape: Any) -> Any:
        # Faster than np.broadcast_to, and so is all arithmetic on the result.
        data = np.empty(shape, source.data.dtype)
        data[...] = source.data
        return Handle(data, source.dtype.scalar)

    Handle.__init__, builder.create_broadcast = make_handle, broadcast


def _trim_launches() -> None:
    executor = interpreter.GridExecutor
    # The tensors are on the CPU already, so there is nothing to copy there and back.
    executor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    describe = functools.cache(inspect.getfullargspec)

    def bind(function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        names = describe(function).args
        given = dict(zip(names, args, strict=False)) | kwargs
        complete = len(given) == len(names) == len(args) + len(kwargs)
        return given if complete else inspect.getcallargs(function, *args, **kwargs)

    interpreter.inspect = SimpleNamespace(**vars(inspect) | {"getfullargspec": describe, "getcallargs": bind})
    convert = interpreter._implicit_cvt
    convert_integer = functools.lru_cache(maxsize=4096, typed=True)(
        lambda value: values.numbered(convert(value))
    )
    interpreter._implicit_cvt = lambda v: (
        convert_integer(v) if type(v) is int else values.numbered(convert(v))
    )


def install() -> None:
    _patch_language_once()
    _trim_builder()
    _trim_launches()
    values.install()
    memory.install()
    for owner, names in ((tl.tensor, _TENSOR_METHODS), (tl, _PURE_FUNCTIONS)):
        for name in names:
            setattr(owner, name, values.remembered(types.replayed(getattr(owner, name), name), name))
    for name in _READING_FUNCTIONS:
        setattr(tl, name, values.numbering(types.replayed(getattr(tl, name), name)))
    for name in _OTHER_FUNCTIONS:
        setattr(tl, name, types.replayed(getattr(tl, name), name))
    reads.install()
