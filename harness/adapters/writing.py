"""Writes an adapter in the plain form, which SGLang reads rightly: one rank, one scale, and whole sites."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ...cases.folders import ADAPTER_CONFIG
from ...models.family import Config
from ...models.projections import Projection

CONFIG, WEIGHTS = ADAPTER_CONFIG, "adapter_model.safetensors"
DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
# Gives the A or the B of a projection, for one expert if it has experts. None stands for zeros.
Factor = Callable[[Projection, str, int], torch.Tensor | None]


class TensorInPieces(NamedTuple):
    key: str
    shape: tuple[int, ...]
    # Gives the tensor's equal pieces along its first axis. None stands for zeros.
    pieces: Callable[[], Iterable[torch.Tensor | None]]


def write_tensors(path: Path, tensors: Sequence[TensorInPieces], dtype: str) -> None:
    """The safetensors library wants all tensors in memory at once. This holds one piece at a time."""
    header, offsets = dict[str, object](), [0]
    for key, shape, _ in tensors:
        offsets.append(offsets[-1] + math.prod(shape) * DTYPES[dtype].itemsize)
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets[-2:]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("xb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for tensor, offset in zip(tensors, offsets, strict=False):
            for number, piece in enumerate(tensor.pieces()):
                if piece is not None:
                    data = piece.to(DTYPES[dtype]).contiguous().flatten().view(torch.uint8).numpy()
                    file.seek(start + offset + number * data.size)
                    file.write(data.data)
        file.truncate(start + offsets[-1])


@dataclass(frozen=True)
class PlainAdapter:
    projections: Sequence[Projection]
    rank: int
    scale: float
    factor: Factor
    # The experts that have weights in a projection.
    experts: Callable[[Projection], Collection[int]]
    # numbered: a tensor for each expert. packed: 3-D tensors.
    expert_format: Literal["numbered", "packed"] = "numbered"
    shared_outer: bool = False
    dtype: str = "BF16"

    @property
    def config(self) -> Config:
        alpha = self.scale * self.rank
        return {
            "peft_type": "LORA",
            "r": self.rank,
            "lora_alpha": int(alpha) if alpha % 1 == 0 else alpha,
            "target_modules": sorted({projection.target for projection in self.projections}),
        }

    def _stored(self, projection: Projection, side: str) -> Iterator[TensorInPieces]:
        shape, experts = projection.shape(side, self.rank), self.experts(projection)

        def pieces(numbers: Iterable[int]) -> Callable[[], Iterable[torch.Tensor | None]]:
            return lambda: (self.factor(projection, side, n) if n in experts else None for n in numbers)

        is_shared = self.shared_outer and side == projection.outer_side
        if not projection.experts:
            yield TensorInPieces(projection.key(side), shape, lambda: [self.factor(projection, side, 0)])
        elif self.expert_format == "packed":
            numbers = [min(experts)] if is_shared else range(projection.experts)
            yield TensorInPieces(projection.key(side), (len(numbers), *shape), pieces(numbers))
        elif is_shared:
            yield TensorInPieces(projection.key(side, 0), shape, pieces([min(experts)]))
        else:
            yield from (TensorInPieces(projection.key(side, n), shape, pieces([n])) for n in experts)

    @property
    def tensors(self) -> list[TensorInPieces]:
        return [
            one for projection in self.projections for side in "AB" for one in self._stored(projection, side)
        ]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.key: tensor.shape for tensor in self.tensors}
