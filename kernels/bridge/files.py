"""Writes a model's or an adapter's folder."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

from ...cases.folders import Folder, Tensors


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def as_tensor(values: NDArray[Any], dtype: str, device: Any = "cpu") -> torch.Tensor:
    return torch.from_numpy(values).to(device, torch_dtype(dtype), memory_format=torch.contiguous_format)


def in_torch(tensors: Tensors) -> dict[str, torch.Tensor]:
    return {key: as_tensor(values, dtype) for key, (values, dtype) in tensors.items()}


def write(folder: Folder, path: Path) -> None:
    path.mkdir()
    for name, text in folder.texts.items():
        (path / name).write_bytes(text)
    for name, tensors in folder.weights.items():
        save = save_file if name.endswith(".safetensors") else torch.save
        save(in_torch(tensors), path / name)
