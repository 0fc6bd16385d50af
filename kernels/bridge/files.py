"""Turns a model's or an adapter's folder into torch's tensors, and into files."""

import itertools
import shutil
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from ...cases import noise
from ...cases.folders import Folder, Tensors
from ...cases.types import Update


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def as_tensor(values: NDArray[Any], dtype: str, device: Any = "cpu") -> torch.Tensor:
    return torch.from_numpy(values).to(device, torch_dtype(dtype), memory_format=torch.contiguous_format)


def in_torch(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {key: as_tensor(values, dtype) for key, (values, dtype) in tensors.items()}


def in_chunks(tensors: list[Any], update: Update) -> list[list[Any]]:
    """The update's chunks, without any that would be empty."""
    tensors = noise.reordered(tensors, update.order)
    edges = sorted({len(tensors) * edge // update.chunks for edge in range(update.chunks + 1)})
    return [tensors[start:end] for start, end in itertools.pairwise(edges)]


def write(folder: Folder, path: Path) -> None:
    """Takes the place of a folder that is there. Whoever has mapped its old files keeps them."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for name, text in folder.texts.items():
        (path / name).write_bytes(text)
    for name, tensors in folder.weights.items():
        save = save_file if name.endswith(".safetensors") else torch.save
        save(in_torch(tensors), path / name)
