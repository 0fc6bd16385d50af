"""The names and shapes of an adapter's tensors, without their values and without running any code."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path

import safetensors

from ...cases.inputs import BadInput
from ..errors import one_line

Shapes = dict[str, tuple[int, ...]]

_LFS_POINTER = b"version https://git-lfs"
# A pickle's index has to be unpickled whole.
LARGEST_PICKLE = 64 << 20
MOST_TENSORS = 1_000_000
# What a trainer leaves beside the weights.
_NOT_WEIGHTS = re.compile(r"training_args|optimizer|scheduler|scaler|rng_state")


def _safetensors(path: Path) -> Shapes:
    """The library maps the file, and reads only its header."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in sorted(file.keys())}
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            start = raw.read(len(_LFS_POINTER))
        if not start:
            raise BadInput(f"{path} is empty") from None
        if start == _LFS_POINTER:
            raise BadInput(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`") from None
        raise BadInput(
            f"{path} is truncated, damaged or no safetensors file: {one_line(error)[:200]}"
        ) from None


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


def own_files(folder: Path) -> list[Path]:
    """The files that hold the adapter: PEFT's by their name, or else any."""
    for stem, suffix in itertools.product(
        ("adapter_model", "adapter_model-*", "*"), ("safetensors", "bin", "pt")
    ):
        if found := [
            path for path in sorted(folder.glob(f"{stem}.{suffix}")) if not _NOT_WEIGHTS.match(path.name)
        ]:
            return found
    raise BadInput(
        f"{folder} holds no weights: neither adapter_model.safetensors nor adapter_model.bin is there"
    )


def read(paths: Sequence[Path]) -> Shapes:
    shapes: Shapes = {}
    for path in paths:
        try:
            if not path.is_file():
                raise BadInput(f"{path} is not a regular file, or is a link to nothing")
            shapes |= _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
        except (OSError, zipfile.BadZipFile) as error:
            raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
        if len(shapes) > MOST_TENSORS:
            raise BadInput(f"{path.parent} holds more than the limit of {MOST_TENSORS:,} tensors")
    return shapes
