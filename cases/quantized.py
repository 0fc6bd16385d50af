"""A case's base weights in a quantized checkpoint.

The exact tier's weights fit these formats without loss. So the dequantized weights are the case's own, and the
reference needs no others.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..models.family import Rules
from ..models.registry import family_of, sites
from . import noise
from .noise import Floats
from .types import ServingCase, Update

# Inputs that share a scale in 4 bits, and the side of a block that shares one in FP8.
GROUP, BLOCK = 32, 128
_OF_AN_EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")
_OF_A_LAYER = re.compile(r".*\.layers\..*_proj\.weight")


def rules(case: ServingCase) -> Rules:
    model, family = case.model, family_of(case.model)
    yield case.tier == "exact", "quantized values are for the exact tier"
    yield family.whole_forward and case.layout.dp == 1, "that model or layout is not quantized here"
    yield model.packing != "fp8" or family.loads_fp8_blocks, f"{model.family} has no FP8 form here"
    yield not any(isinstance(step, Update) for step in case.steps), "quantized weights are not updated here"
    for site in sites(model):
        if site.experts or (model.packing == "fp8" and site.layer is not None):
            ranks = case.layout.moe_tp if site.experts else case.layout.tp
            split, whole = [part.rows for part in site.parts], [site.inputs]
            split, whole = (split, whole) if site.split == "outputs" else (whole, split)
            fits = all(width % (BLOCK * ranks) == 0 for width in split) and whole[0] % BLOCK == 0
            yield fits, f"a rank's quantized widths are multiples of {BLOCK}"


def _scaled(case: ServingCase, name: str, weight: Floats, rows: int, inputs: int) -> tuple[Floats, Floats]:
    """The levels, and a scale for each block. Neighbours mostly differ, so that taking the wrong one shows."""
    blocks = weight.reshape(-1, rows, weight.shape[1] // inputs, inputs)
    largest = np.abs(blocks).max(axis=(1, 3))
    levels = 2.0 ** (noise.bits(case.base_seed, f"{name}/levels", largest.shape) % 3)
    scales = np.where(largest, largest, 1.0) / levels
    return (blocks / scales[:, None, :, None]).reshape(weight.shape), scales


def _eight_to_a_word(levels: Floats) -> NDArray[np.int32]:
    """Packs levels as compressed-tensors does: raised by 8, and the first in the lowest bits."""
    nibbles = (levels + 8).astype(np.uint32).reshape(len(levels), -1, 8)
    words: NDArray[np.uint32] = (nibbles << (4 * np.arange(8, dtype=np.uint32))).sum(axis=-1, dtype=np.uint32)
    return words.view(np.int32)


def saved(case: ServingCase, name: str, weight: Floats) -> Iterator[tuple[str, NDArray[Any], str]]:
    """What the checkpoint has for one plain tensor: names, values, and the names of their torch dtypes."""
    packing = case.model.packing
    if packing == "fp8" and _OF_A_LAYER.fullmatch(name):
        levels, scales = _scaled(case, name, weight, BLOCK, BLOCK)
        yield name, levels, "float8_e4m3fn"
        yield f"{name}_scale_inv", scales, "float32"
    elif packing in ("wna16", "marlin") and _OF_AN_EXPERT.fullmatch(name):
        levels, scales = _scaled(case, name, weight, 1, GROUP)
        yield f"{name}_packed", _eight_to_a_word(levels), "int32"
        yield f"{name}_scale", scales, case.server.dtype
    else:
        yield name, weight, case.server.dtype
