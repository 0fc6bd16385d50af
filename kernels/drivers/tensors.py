"""Takes a case's rows into a padded batch, and results back out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rows:
    """Where a layer finds the case's rows: `taken[i]` sits at `placed[i]`, and the rest of `count` is padding."""

    count: int
    taken: list[int]
    placed: list[int]

    @classmethod
    def leading(cls, taken: list[int], count: int) -> "Rows":
        return cls(count, taken, list(range(len(taken))))

    def spread(self, values: Any, padding: Any = 1) -> Any:
        spread = np.empty((self.count, *values.shape[1:]), dtype=values.dtype)
        spread[:] = padding
        spread[self.placed] = values[self.taken]
        return spread


def integers(values: Any, device: str) -> torch.Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=device)


def as_array(tensor: torch.Tensor) -> NDArray[np.float32]:
    """float32 holds every dtype under test exactly."""
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()
