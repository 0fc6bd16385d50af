"""Makes the index of a `tl.range` loop a tensor, as the compiler does. The interpreter leaves it a Python int."""

from collections.abc import Iterator
from typing import Any

from triton.runtime import interpreter

from ..stand_ins.usage import note


def install() -> None:
    stock_patch = interpreter._patch_lang_core

    def patch(language: Any, *scope: Any) -> None:
        stock_patch(language, *scope)
        integers = language.static_range

        def indices(*bounds: Any, **hints: Any) -> Iterator[Any]:
            note("loop-indices")
            return map(interpreter._implicit_cvt, integers(*bounds, **hints))

        language.range = indices

    interpreter._patch_lang_core = patch
