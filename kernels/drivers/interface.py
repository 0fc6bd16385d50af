"""A driver is one rank's way into SGLang. Checks ask it in the case's terms: steps, sites and adapters.

What SGLang calls a layer, and where its pool keeps it, is the driver's own business.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from ...cases.observations import Observation, Stop
from ...cases.types import ServingCase
from ...models.sites import Site
from ..bridge import failures
from ..bridge.runtime import RankContext

# Called with the number of a batch's step once the server is ready for it, and where to note what is seen.
OnBatch = Callable[[int, Observation], None]


@dataclass(frozen=True)
class HookCall:
    """What the hooks of one MoE layer are given. `inputs` and `outputs` have a tensor for each site."""

    sites: list[Site]
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    routing_weights: torch.Tensor
    experts: torch.Tensor


class Driver(ABC):
    """What the MoE hooks need. The `manager` driver answers further questions."""

    def __init__(self, case: ServingCase, context: RankContext, folder: Path, seen: Observation) -> None:
        """`folder` is for files that SGLang must read. `seen` takes the pool's state after each step."""
        self.case, self.context, self.folder, self.seen = case, context, folder, seen

    @abstractmethod
    def start(self) -> None:
        """Starts the server, up to where it would take its first request."""

    @abstractmethod
    def serve(self, on_batch: OnBatch) -> None:
        """Takes the case's steps in order. A capture of a graph calls `on_batch` too, and discards what it sees."""

    def stop_for(self, error: Exception, root: Path) -> Stop:
        """What an exception from any of the other methods means."""
        return failures.stop_for(error, root, self.context.rank, None, may_refuse=False)

    @abstractmethod
    def rows(self, step: int) -> int:
        """How many rows the layers see, padding included."""

    @abstractmethod
    def call_hooks(self, step: int, given: HookCall) -> list[torch.Tensor]:
        """Returns the outputs, with the adapters' updates added."""
