"""A case's base weights in a quantized checkpoint.

The exact tier's weights fit these formats without loss. So the dequantized weights are the case's own, and the
reference needs no others.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..models.family import Config, Rules
from ..models.registry import family_of, sites
from . import noise
from .noise import Floats
from .types import Model, Packing, ServingCase

# Inputs that share a scale in 4 bits, and the side of a block that shares one in 8.
GROUP, BLOCK = 32, 128
_OF_AN_EXPERT = re.compile(r".*\.experts\.\d+\.\w+\.weight")
_OF_A_LAYER = re.compile(r".*\.layers\..*_proj\.weight")


class Format(NamedTuple):
    # The 8-bit formats cover all the decoder's layers, and round their inputs too. int4 is for the experts.
    levels: Literal["float8_e4m3fn", "int8", "int4"]
    # The rows and the inputs that share a scale. 0 stands for all.
    block: tuple[int, int]
    # config.json's quantization_config. Without one, `stand_ins/packing.py` gives the experts their method.
    config: Config | None = None
    # --quantization, where SGLang would pick a method that needs a GPU.
    flag: str | None = None


_FP8_BY_CHANNEL = {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True},
    "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
}
_DYNAMIC = {"activation_scheme": "dynamic"}
_IN_BLOCKS = _DYNAMIC | {"weight_block_size": [BLOCK, BLOCK]}
FORMATS: dict[Packing, Format] = {
    "fp8": Format("float8_e4m3fn", (BLOCK, BLOCK), {"quant_method": "fp8", **_IN_BLOCKS}),
    "fp8-tensor": Format("float8_e4m3fn", (0, 0), {"quant_method": "fp8", **_DYNAMIC}),
    "fp8-channel": Format(
        "float8_e4m3fn",
        (1, 0),
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"all": _FP8_BY_CHANNEL},
            "ignore": ["lm_head", "re:.*mlp.gate$"],
        },
    ),
    "w8a8-fp8": Format("float8_e4m3fn", (1, 0), {"quant_method": "w8a8_fp8"}),
    "int8": Format("int8", (BLOCK, BLOCK), {"quant_method": "blockwise_int8", **_IN_BLOCKS}),
    "w8a8-int8": Format("int8", (1, 0), {"quant_method": "w8a8_int8"}),
    # compressed-tensors' layout, for the Triton runner and for Marlin.
    "wna16": Format("int4", (1, GROUP)),
    "marlin": Format("int4", (1, GROUP)),
    "gptq": Format(
        "int4",
        (1, GROUP),
        {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": GROUP,
            "sym": True,
            "desc_act": False,
            # These stay plain.
            "dynamic": {r"-:.*(self_attn|shared_experts|mlp\.(gate|up|down)).*": {}},
        },
        "moe_wna16",
    ),
}


def format_of(model: Model) -> Format | None:
    return FORMATS.get(model.packing)


def rounds_inputs(model: Model) -> bool:
    return model.packing in FORMATS and FORMATS[model.packing].levels != "int4"


def rules(case: ServingCase) -> Rules:
    model, family = case.model, family_of(case.model)
    yield family.whole_forward and case.layout.dp == 1, "that model or layout is not quantized here"
    yield not rounds_inputs(model) or family.loads_8_bits, f"{model.family} has no 8-bit form here"
    yield case.server.dtype != "float32", "quantized weights are served in half precision"
    for site in sites(model):
        if site.experts or (rounds_inputs(model) and site.layer is not None):
            ranks = case.layout.moe_tp if site.experts else case.layout.tp
            split, whole = [part.rows for part in site.parts], [site.inputs]
            split, whole = (split, whole) if site.split == "outputs" else (whole, split)
            fits = all(width % (BLOCK * ranks) == 0 for width in split) and whole[0] % BLOCK == 0
            yield fits, f"a rank's quantized widths are multiples of {BLOCK}"


def _scaled(case: ServingCase, name: str, weight: Floats, block: tuple[int, int]) -> tuple[Floats, Floats]:
    """The levels, and a scale for each block. Neighbours mostly differ, so that taking the wrong one shows."""
    rows, inputs = (side or whole for side, whole in zip(block, weight.shape, strict=True))
    blocks = weight.reshape(-1, rows, weight.shape[1] // inputs, inputs)
    largest = np.abs(blocks).max(axis=(1, 3))
    levels = 2.0 ** (noise.bits(case.base_seed, f"{name}/levels", largest.shape) % 3)
    scales = np.where(largest, largest, 1.0) / levels
    return (blocks / scales[:, None, :, None]).reshape(weight.shape), scales


def _eight_to_a_word(levels: Floats) -> NDArray[np.int32]:
    """Packs levels as compressed-tensors and GPTQ do: raised by 8, and the first in the lowest bits."""
    nibbles = (levels + 8).astype(np.uint32).reshape(len(levels), -1, 8)
    words: NDArray[np.uint32] = (nibbles << (4 * np.arange(8, dtype=np.uint32))).sum(axis=-1, dtype=np.uint32)
    return words.view(np.int32)


def saved(case: ServingCase, name: str, weight: Floats) -> Iterator[tuple[str, NDArray[Any], str]]:
    """What the checkpoint has for one plain tensor: names, values, and the names of their torch dtypes."""
    form, dtype = format_of(case.model), case.server.dtype
    if not form or not (_OF_AN_EXPERT if form.levels == "int4" else _OF_A_LAYER).fullmatch(name):
        yield name, weight, dtype
        return
    levels, scales = _scaled(case, name, weight, form.block)
    if case.model.packing == "gptq":
        yield name.replace(".weight", ".qweight"), _eight_to_a_word(levels).T.copy(), "int32"
        yield name.replace(".weight", ".scales"), scales.T.copy(), dtype
    elif form.levels == "int4":
        yield f"{name}_packed", _eight_to_a_word(levels), "int32"
        yield f"{name}_scale", scales, dtype
    else:
        yield name, levels, form.levels
        suffix = "_scale_inv" if form.block == (BLOCK, BLOCK) else "_scale"
        yield name + suffix, scales.reshape(()) if form.block == (0, 0) else scales, "float32"
