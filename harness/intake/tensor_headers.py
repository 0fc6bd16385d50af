"""The names and shapes of an adapter's tensors, without their values and without running any code."""

import json
import math
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from ...strategies.cases.inputs import BadInput
from ..errors import one_line

Shapes = dict[str, tuple[int, ...]]

# The safetensors format's own limit.
LARGEST_HEADER = 100_000_000
# A pickle's index has to be unpickled whole.
LARGEST_PICKLE = 64 << 20
MOST_TENSORS = 1_000_000
# What a trainer leaves beside the weights.
_NOT_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")


def _is_entry(entry: Any) -> bool:
    lists = [entry.get(name) for name in ("shape", "data_offsets")] if isinstance(entry, dict) else [None]
    whole = all(
        isinstance(values, list) and all(type(n) is int and n >= 0 for n in values) for values in lists
    )
    return whole and len(entry["data_offsets"]) == 2


def _safetensors(path: Path) -> Shapes:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(9)
        length = int.from_bytes(start[:8], "little")
        if start.startswith(b"version h"):
            raise BadInput(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if size > 8 and not start.endswith(b"{"):
            raise BadInput(f"{path} is not a safetensors file")
        if length > LARGEST_HEADER:
            raise BadInput(f"{path} has a header of {length:,} bytes, above the limit of {LARGEST_HEADER:,}")
        if size < 9 or 8 + length > size:
            raise BadInput(
                f"{path} is empty" if not size else f"{path} is truncated: it ends inside its header"
            )
        try:
            header = json.loads(start[8:] + file.read(max(0, length - 1)))
        except (ValueError, RecursionError):
            raise BadInput(f"{path} is damaged: its header is not JSON") from None
    header.pop("__metadata__", None)
    if not all(map(_is_entry, header.values())):
        raise BadInput(f"{path} is damaged: its header does not describe tensors")
    needed = 8 + length + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if needed != size:
        state = "truncated" if size < needed else "damaged"
        raise BadInput(f"{path} is {state}: its header describes {needed:,} bytes, and it has {size:,}")
    return {key: tuple(header[key]["shape"]) for key in sorted(header)}


def _pickled(path: Path) -> Shapes:
    # Imported here, since it takes seconds and safetensors files do without.
    import torch

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            index = sum(entry.file_size for entry in archive.infolist() if entry.filename.endswith(".pkl"))
    else:
        index = path.stat().st_size
        with path.open("rb") as file:
            if file.read(1) != b"\x80":
                raise BadInput(f"{path} is empty, truncated, or not a file that torch.save wrote")
    if index > LARGEST_PICKLE:
        raise BadInput(
            f"{path} holds a pickle above the limit of {LARGEST_PICKLE >> 20} MiB; save it as safetensors"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors = torch.load(path, map_location="meta", weights_only=True)
    except Exception as error:
        code = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"loading it would run {code[1]}" if code else f"it is damaged ({one_line(error)[:120]})"
        raise BadInput(f"cannot read {path} as plain tensors: {cause}") from None
    if not isinstance(tensors, dict) or not all(
        isinstance(value, torch.Tensor) for value in tensors.values()
    ):
        raise BadInput(f"{path} holds something other than tensors by name")
    return {str(key): tuple(value.shape) for key, value in tensors.items()}


def weight_files(folder: Path) -> list[Path]:
    """As SGLang picks them: every safetensors file, or else every pickle."""
    for pattern in ("*.safetensors", "*.bin", "*.pt"):
        if found := [path for path in sorted(folder.glob(pattern)) if not _NOT_WEIGHTS.match(path.name)]:
            return found
    raise BadInput(
        f"{folder} holds no weights: neither adapter_model.safetensors nor adapter_model.bin is there"
    )


def read(paths: list[Path]) -> Shapes:
    shapes: Shapes = {}
    for path in paths:
        try:
            if not path.is_file():
                raise BadInput(f"{path} is not a regular file, or is a link to nothing")
            shapes |= _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        if len(shapes) > MOST_TENSORS:
            raise BadInput(f"{path.parent} holds more than the limit of {MOST_TENSORS:,} tensors")
    # Trainers save a tensor with no elements for a matrix that the model lacks.
    return {key: shape for key, shape in shapes.items() if math.prod(shape)}
