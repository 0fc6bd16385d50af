"""What a running server offers to the cases that are drawn for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..models.projections import Projection, whole_sites

# Of a generated adapter. Each is written to the shared folder, and read by every rank.
MOST_VALUES = 1 << 25
# An eviction takes an adapter for each slot.
MOST_SLOTS_TO_FILL = 16


@dataclass(frozen=True)
class RunningModel:
    # Those that the server takes, and that the known findings do not warn of.
    projections: tuple[Projection, ...]
    max_rank: int
    # How many adapters of ours may be loaded at once, and how many slots a batch has.
    room: int = 1
    slots: int = 1
    # No other adapter is loaded, so none is put out of its slot when ours take them all.
    may_fill_the_slots: bool = False
    kv_heads: int = 1
    top_k: int = 0
    ep: int = 1
    dp: int = 1
    shared_outer: bool = False
    # Of a request, with what it generates.
    most_tokens: int = 1 << 10
    # By the folder of each of the user's adapters, the short names of its modules.
    own: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def experts(self) -> int:
        return max(projection.experts for projection in self.projections)

    def values_a_rank(self, paths: Iterable[str], experts: int = 0) -> int:
        """Of an adapter on these projections, with weights for so many experts, or for all."""
        return sum(
            (one.inputs + one.outputs) * ((experts or one.experts) if one.experts else 1)
            for one in whole_sites(paths, self.projections)
        )
