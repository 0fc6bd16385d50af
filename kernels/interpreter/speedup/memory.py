"""Loads and stores a tile's active lanes with one NumPy call. Triton's own loop visits every lane."""

from typing import Any

import numpy as np
from triton.runtime import interpreter

from .. import bounds


def install() -> None:
    memory = interpreter._interpreter
    stock_load, stock_store = memory.load, memory.store

    def load(pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        if pointers.size == 1 or mask.dtype != np.bool_ or other.dtype != dtype:
            return stock_load(pointers, mask, other, dtype)
        result, active = other.copy(), pointers[mask]
        if active.size:
            region = bounds.touch(active, dtype.itemsize, "reads")
            result[mask] = region.elements(dtype)[region.indices(active, dtype.itemsize)]
        return result

    def store(pointers: Any, values: Any, mask: Any) -> None:
        if pointers.size == 1 or mask.dtype != np.bool_:
            stock_store(pointers, values, mask)
        elif (active := pointers[mask]).size:
            stored = values[mask]
            region = bounds.touch(active, values.itemsize, "writes", stored)
            region.elements(values.dtype)[region.indices(active, values.itemsize)] = stored

    memory.load, memory.store = load, store
