"""Loads and stores a tile's active lanes with one NumPy call. Triton's own loop visits every lane."""

from typing import Any

import numpy as np
from triton.runtime import interpreter

from .. import bounds


def _lanes(active: Any, dtype: Any, verb: str) -> tuple[Any, Any]:
    region = bounds.region_of(int(active.min()), int(active.max()), dtype.itemsize, verb)
    return region.elements(dtype), (active - region.start).view(np.int64) >> (dtype.itemsize.bit_length() - 1)


def install() -> None:
    memory = interpreter._interpreter
    stock_load, stock_store = memory.load, memory.store

    def load(pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        if pointers.size == 1 or mask.dtype != np.bool_ or other.dtype != dtype:
            return stock_load(pointers, mask, other, dtype)
        result, active = other.copy(), pointers[mask]
        if active.size:
            elements, indices = _lanes(active, dtype, "reads")
            result[mask] = elements[indices]
        return result

    def store(pointers: Any, values: Any, mask: Any) -> None:
        if pointers.size == 1 or mask.dtype != np.bool_:
            stock_store(pointers, values, mask)
        elif (active := pointers[mask]).size:
            elements, indices = _lanes(active, values.dtype, "writes")
            elements[indices] = values[mask]

    memory.load, memory.store = load, store
