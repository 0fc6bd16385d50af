"""Writes an adapter's update in the plain form, and shows that it is the same."""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from ...cases.inputs import BadInput
from ...models.derived.anatomy import Matrix
from ...models.family import Config
from ..deployments import adapter_folder
from ..errors import CannotTest
from .update import AdapterUpdate, row_numbers
from .writing import CONFIG, WEIGHTS, PlainAdapter, write_tensors

_KEPT_SETTINGS = ("base_model_name_or_path", "revision", "task_type", "fan_in_fan_out")
# A scale that is folded into B rounds each entry once, in float32.
_ROUNDING = 2.0**-23


class Comparison(NamedTuple):
    matrices: int
    # As a share of the sum of the terms' sizes.
    largest_difference: float


def config_of(update: AdapterUpdate, plain: PlainAdapter) -> Config:
    given = update.folder.config
    return plain.config | {name: given[name] for name in _KEPT_SETTINGS if given.get(name)}


def _applied(update: AdapterUpdate, matrix: Matrix, expert: int, inputs: torch.Tensor) -> torch.Tensor:
    """What the update adds to the outputs, and beside it the sizes of what was summed."""
    sums = torch.zeros(2, matrix.outputs, dtype=torch.float64)
    for term in update.terms.get(matrix.path, {}).get(expert, ()):
        b, inner = update.factor(term, "B").double(), update.factor(term, "A").double() @ inputs
        sums[:, row_numbers(term.rows)] += term.scale * torch.stack((b @ inner, b.abs() @ inner.abs()))
    return sums


def compare(given: AdapterUpdate, written: AdapterUpdate) -> Comparison:
    """Two updates that differ anywhere differ on a random input, which is far cheaper than multiplying them out."""
    matrices, largest, random = 0, 0.0, torch.Generator().manual_seed(0)
    for path in dict.fromkeys((*given.terms, *written.terms)):
        matrix = given.model.whole.matrices[path]
        inputs = torch.randn(matrix.inputs, dtype=torch.float64, generator=random)
        for expert in sorted({*given.terms.get(path, ()), *written.terms.get(path, ())}):
            (wanted, sizes), (got, _) = (_applied(one, matrix, expert, inputs) for one in (given, written))
            if not sizes.isfinite().all():
                raise BadInput(
                    f"the adapter {given.folder.path} has NaN or infinity in its matrices for {path}"
                )
            difference = float(((got - wanted).abs() / sizes.clamp(min=1e-300)).max())
            if not difference <= _ROUNDING:
                raise CannotTest(f"the update of {path} came out different, so nothing was written")
            matrices, largest = matrices + 1, max(largest, difference)
    return Comparison(matrices, largest)


def require_free(out: Path) -> None:
    if os.path.lexists(out):
        raise BadInput(f"{out} is there already, and `repair` never overwrites; name a new folder")


def write(update: AdapterUpdate, plain: PlainAdapter, out: Path) -> Comparison:
    """`out` appears only when it is whole and has been compared."""
    # On the disk that `out` will be on, and with no folder made that a failure would leave behind.
    nearest = next(parent for parent in out.absolute().parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".repair-", dir=nearest) as scratch:
        (folder := Path(scratch, "adapter")).mkdir()
        (folder / CONFIG).write_text(json.dumps(config_of(update, plain), indent=2) + "\n")
        write_tensors(folder / WEIGHTS, plain.tensors, plain.dtype)
        comparison = compare(update, AdapterUpdate(update.model, adapter_folder.read(folder)))
        require_free(out)
        out.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(out)
    return comparison
