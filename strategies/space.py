"""The values that the strategies draw from. Each list starts with its simplest value."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hypothesis import strategies as st

from ..cases import shapes
from ..cases.running import RunningModel
from ..cases.types import Backend, Dtype, Model

T = TypeVar("T")
Draw = st.DrawFn


@dataclass(frozen=True)
class Space:
    dtypes: tuple[Dtype, ...] = ("float16", "bfloat16", "float32")
    widths: tuple[int, ...] = (16, 8, 24, 32)
    # Around the tiles of 32 to 512, and long enough for split-K.
    large_widths: tuple[int, ...] = (40, 56, 64, 72, 120, 128, 136, 248, 256, 264, 512, 520, 1032)
    head_sizes: tuple[int, ...] = (8, 16, 24)
    # Query heads for each KV head, and KV heads for each rank where they are not replicated.
    head_groups: tuple[int, ...] = (1, 2, 3)
    heads_a_rank: tuple[int, ...] = (1, 2)
    # For each EP rank.
    experts: tuple[int, ...] = (2, 1, 3, 4)
    large_experts: tuple[int, ...] = (8, 16, 33)
    logprob_backends: tuple[Backend, ...] = ("triton", "csgmv")
    max_ranks: tuple[int, ...] = (1, 2, 3, 4, 8, 16, 5, 7)
    large_max_ranks: tuple[int, ...] = (9, 12, 16, 17, 24, 32, 33, 48, 64, 65, 128, 136)
    tokens: tuple[int, ...] = (1, 2, 3, 5)
    # Around the row tiles and chunk sizes of 16 to 128.
    large_tokens: tuple[int, ...] = (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129)
    top_ks: tuple[int, ...] = (1, 2, 3, 4, 8)
    chunks: tuple[int, ...] = (16, 32, 64, 128)
    tiles_of: tuple[str, ...] = ("cpu", "cpu", "NVIDIA H200", "NVIDIA B200")
    live_tp: tuple[int, ...] = (2, 2, 2, 4, 4, 8)
    models: dict[str, Model] = field(default_factory=shapes.load)
    # Cases may then need real graph runners and half-precision attention.
    has_a_gpu: bool = False
    # On a GPU. Each build of Marlin's kernels takes nvcc minutes.
    builds_marlin: bool = True
    # Under --server.
    server: RunningModel | None = None


# On a GPU each new width, rank or dtype costs a compilation of seconds.
FEW_SPECIALISATIONS = Space(
    dtypes=("bfloat16",),
    widths=(64,),
    large_widths=(64,),
    head_sizes=(64,),
    head_groups=(2,),
    heads_a_rank=(1,),
    experts=(4,),
    large_experts=(33,),
    logprob_backends=("triton",),
    max_ranks=(16,),
    large_max_ranks=(16,),
    top_ks=(2,),
    chunks=(16,),
    tiles_of=("cpu",),
    live_tp=(2, 2, 4, 8),
    builds_marlin=False,
)
_current = [Space()]


def current() -> Space:
    return _current[0]


def use(space: Space) -> None:
    _current[0] = space


@functools.cache
def _below(count: int) -> st.SearchStrategy[int]:
    """Looking a strategy up in Hypothesis's own cache takes as long as drawing from it."""
    return st.integers(0, count - 1)


def pick(draw: Draw, values: Sequence[T]) -> T:
    return values[draw(_below(len(values)))] if len(values) > 1 else values[0]


def one_in(draw: Draw, odds: int) -> bool:
    return draw(_below(odds)) == odds - 1


def some(draw: Draw, values: Sequence[T], at_least: int = 1, at_most: int = 1 << 20) -> tuple[T, ...]:
    """A subset, in the order given."""
    left = list(range(len(values)))
    count = pick(draw, range(at_least, min(at_most, len(values)) + 1))
    chosen = [left.pop(pick(draw, range(len(left)))) for _ in range(count)]
    return tuple(values[position] for position in sorted(chosen))


def seed(draw: Draw) -> int:
    return draw(st.integers(0, 99))
