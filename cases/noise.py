"""Random numbers that depend on a seed and a name alone.

Neither NumPy nor torch promises the same stream in a later version, and a saved case must yield the same
tensors for ever. This is SplitMix64 used as a counter hash.
"""

import hashlib
import math
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from .types import Dtype, Tier

T = TypeVar("T")
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

SIGNIFICAND_BITS: dict[Dtype, int] = {"float16": 11, "bfloat16": 8, "float32": 24}


def bits(seed: int, name: str, shape: tuple[int, ...]) -> Ints:
    """Uniform integers below 2**53."""
    start = int.from_bytes(hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest(), "little")
    state = np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(start)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return (state >> np.uint64(11)).view(np.int64).reshape(shape)


def reordered(items: list[T], order: int) -> list[T]:
    """Order 0 changes nothing, 1 reverses, and any other shuffles."""
    if order < 2:
        return items[::-1] if order else items
    return [items[position] for position in np.argsort(bits(order, "keys", (len(items),)), kind="stable")]


def _signed(noise: Ints, tier: Tier, dtype: Dtype) -> Floats:
    signs = (noise & 1) * 2.0 - 1.0
    if tier == "exact":
        return signs
    steps = 1 << (SIGNIFICAND_BITS[dtype] - 1)
    return signs * (steps + ((noise >> 1) & (steps - 1))) / (2 * steps)


def dense(seed: int, name: str, shape: tuple[int, ...], tier: Tier, dtype: Dtype) -> Floats:
    """Entries of either sign: 1 in the exact tier, else between 0.5 and 1 with every bit of the dtype in use."""
    return _signed(bits(seed, name, shape), tier, dtype)


def sparse(seed: int, name: str, shape: tuple[int, ...], per_row: int, tier: Tier, dtype: Dtype) -> Floats:
    """Like `dense`, with at most `per_row` entries in a row.

    The count is odd, so that a sum of signs is never zero. Half the rows use the last column, which is
    where a wrong mask or a partial tile shows.
    """
    noise = bits(seed, name, shape)
    count = (min(per_row, shape[-1]) - 1) | 1
    order = noise >> 26
    order[..., -1] *= (noise[..., -1] >> 25) & 1
    order = order * shape[-1] + np.arange(shape[-1])
    threshold = np.partition(order, count - 1, axis=-1)[..., count - 1 : count]
    return np.where(order <= threshold, _signed(noise, tier, dtype), 0.0)
