"""Mends the faults of Triton's interpreter that stop a valid kernel, and evens out its releases."""

import ast
import operator
from typing import Any

import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import KernelInterface

from ..bridge.features import around

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def _typed_as_boolean(compare: Any) -> Any:
    def corrected(builder: Any, left: Any, right: Any) -> Any:
        result = compare(builder, left, right)
        result.dtype = tl.int1
        return result

    return corrected


def _make_comparisons_boolean() -> None:
    """The interpreter gives a comparison its operands' type, and broadcasts a scalar one as that type.

    The mask is then one of integers, which 3.9 refuses to load or store with, or of floats, which `&` refuses.
    """
    builder = interpreter.InterpreterBuilder
    for name, method in list(vars(builder).items()):
        if name.startswith(("create_icmp", "create_fcmp")):
            setattr(builder, name, _typed_as_boolean(method))


def _let_scalars_bound_loops() -> None:
    """A scalar is an array of one element. Before 3.7 it goes to `int`, which NumPy refuses from 2.4 on."""

    @around(interpreter, "_patch_lang_tensor")
    def patch(stock: Any, tensor: Any, *scope: Any) -> None:
        stock(tensor, *scope)
        tensor.__index__ = lambda scalar: int(scalar.handle.data.item())


def _wrap_masks(handle: Any) -> None:
    """Some releases pass on a block pointer's or a TMA descriptor's mask as a bare array, whose `data` is none."""

    @around(handle, "materialize_pointers")
    def materialize(stock: Any, *args: Any) -> Any:
        pointers, mask = stock(*args)
        is_wrapped = isinstance(mask, interpreter.TensorHandle)
        return pointers, mask if is_wrapped else interpreter.TensorHandle(mask, tl.int1)


def _launch_through_run() -> None:
    """In 3.5 each kernel has a `run` of its own, and `kernel[grid]` goes around even that."""
    function = interpreter.InterpretedFunction
    stock_init, executor_for = function.__init__, function.__getitem__

    def init(kernel: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(kernel, *args, **kwargs)
        del kernel.run

    def run(kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
        return executor_for(kernel, grid)(*args, **kwargs)

    function.__init__, function.run, function.__getitem__ = init, run, KernelInterface.__getitem__


def _round_away_from_zero(value: Any) -> Any:
    return tl.where(value < 0, -tl.floor(0.5 - value), tl.floor(value + 0.5))


def _supply_libdevice() -> None:
    """The interpreter has nothing of CUDA's libdevice. NumPy's own division rounds to nearest, as `div_rn` does."""
    for module in (libdevice, cuda_libdevice):
        module.div_rn, module.round = operator.truediv, _round_away_from_zero


def _round_to_fp8_as_a_gpu_does() -> None:
    """The interpreter loses the carry of a value that rounds up to a power of two, and so may halve it."""

    @around(interpreter.InterpreterBuilder, "create_fp_to_fp")
    def convert(stock: Any, builder: Any, source: Any, target: Any, rounding: Any) -> Any:
        dtype = _FP8.get(target.scalar.name)
        if dtype is None or rounding != interpreter._ir.ROUNDING_MODE.RTNE:
            return stock(builder, source, target, rounding)
        values, largest = torch.tensor(builder.cast_impl(source, tl.float32).data), torch.finfo(dtype).max
        stored = values.clamp(-largest, largest).to(dtype).view(torch.uint8)
        return interpreter.TensorHandle(stored.numpy(), target.scalar)


def _skip_assertions() -> None:
    """The compiler leaves a kernel's `assert` out, unless it is told to debug."""
    interpreter.ASTTransformer.visit_Assert = lambda _, node: ast.copy_location(ast.Pass(), node)


def install() -> None:
    """Call it before any kernel is defined."""
    _make_comparisons_boolean()
    _let_scalars_bound_loops()
    _supply_libdevice()
    _skip_assertions()
    _round_to_fp8_as_a_gpu_does()
    for name in vars(interpreter).keys() & {"BlockPointerHandle", "TensorDescHandle"}:
        _wrap_masks(getattr(interpreter, name))
    if not hasattr(interpreter.InterpretedFunction, "run"):
        _launch_through_run()
