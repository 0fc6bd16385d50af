"""Gives a function of SGLang's the code that it has in another copy of its file, in this process's memory."""

import gc
import importlib
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType

from triton.runtime.interpreter import InterpretedFunction

from . import bytecode


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def swap(root: Path, file: str, function: str, copy: Path) -> None:
    """`file` is relative to the package. Raises LookupError, or ValueError if the two close over other names."""
    importlib.import_module(f"sglang.{file.removesuffix('.py').removesuffix('/__init__').replace('/', '.')}")
    path = str(root / "sglang" / file)
    codes = _codes(compile(bytecode.rewriter.tree(copy.read_bytes(), path), copy, "exec", dont_inherit=True))
    new = {code.co_qualname: code for code in codes}[function]
    # A decorator may have hidden the function from its module.
    gc.unfreeze()
    for item in gc.get_objects():
        if type(item) is FunctionType and (item.__code__.co_filename, item.__code__.co_qualname) == (
            path,
            function,
        ):
            item.__code__ = new
            InterpretedFunction.rewritten_fn.pop(item, None)
    gc.freeze()
