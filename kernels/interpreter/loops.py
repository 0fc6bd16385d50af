"""Makes the index of a `tl.range` loop a tensor, as the compiler does. The interpreter leaves it a Python int."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from triton.runtime import interpreter

from ..bridge.features import around
from ..stand_ins.usage import note


def for_plain_ranges_too() -> None:
    """Where the loop converts its index, in kernels that have not run yet. No LoRA kernel does."""

    def visit(transformer: Any, loop: ast.For) -> Any:
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) == "range":
            converts = any(
                re.search(rf"\b{ast.unparse(loop.target)}\.to\(", ast.unparse(s)) for s in loop.body
            )
            if converts:
                loop.iter.func = ast.parse("tl.range", mode="eval").body
        return transformer.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit


def install() -> None:
    @around(interpreter, "_patch_lang_core")
    def patch(stock: Any, language: Any, *scope: Any) -> None:
        stock(language, *scope)
        integers = language.static_range

        def indices(*bounds: Any, **hints: Any) -> Iterator[Any]:
            note("loop-indices")
            return map(interpreter._implicit_cvt, integers(*bounds, **hints))

        language.range = indices
