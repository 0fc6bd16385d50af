"""Gives a model's experts 4-bit weights, through SGLang's own compressed-tensors schemes.

Stood in for are the parsed quantization config, and on a CPU Marlin's repacking, by its shapes alone.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ...cases.quantized import GROUP
from ..bridge.features import Absent, call, find, need, need_module
from .stubs import Stub
from .usage import note

_HOME = "sglang.srt.layers.quantization.compressed_tensors"
_SCHEMES = {"marlin": "CompressedTensorsWNA16MoE", "wna16": "CompressedTensorsWNA16TritonMoE"}
_BITS = 4


def _repacked(packed: torch.Tensor, _order: Any, inputs: int, outputs: int, bits: int) -> torch.Tensor:
    return packed.new_zeros(len(packed), inputs // 16, outputs * bits // 2)


def _config(**attributes: Any) -> Stub:
    return Stub([need("CompressedTensorsConfig", f"{_HOME}.compressed_tensors")], **attributes)


def repack_by_shapes() -> Any:
    """Returns the schemes' module."""
    module = need_module(f"{_HOME}.schemes.compressed_tensors_wNa16_moe")
    if not torch.cuda.is_available():
        module.gptq_marlin_moe_repack = _repacked
        module.marlin_make_workspace = lambda device, *_: torch.zeros(1, dtype=torch.int32, device=device)
    return module


def _scheme(packing: str) -> Any:
    module = repack_by_shapes()
    module.CompressionFormat = SimpleNamespace(pack_quantized=SimpleNamespace(value="pack-quantized"))
    # Its class is in a package that may be missing.
    weights = Stub((), num_bits=_BITS, strategy="group", group_size=GROUP, symmetric=True, actorder=None)
    config = _config(quant_format="pack-quantized", target_scheme_map={"Linear": {"weights": weights}})
    return call(getattr(module, _SCHEMES[packing]), config, weight_quant=weights)


@contextlib.contextmanager
def packed_experts(packing: str) -> Iterator[None]:
    if packing not in _SCHEMES:
        yield
        return
    note("packed-weights")
    method = find("CompressedTensorsFusedMoEMethod", f"{_HOME}.compressed_tensors")
    if not hasattr(method, "get_marlin_quant_info" if packing == "marlin" else "get_triton_quant_info"):
        raise Absent(
            f"this release has no MoE LoRA over {packing} weights", "CompressedTensorsFusedMoEMethod"
        )
    experts = need("FusedMoE", "sglang.srt.layers.moe.fused_moe_triton.layer")
    stock = experts.__init__

    def get_quant_method(layer: Any, *_: Any, **__: Any) -> Any:
        layer.scheme = _scheme(packing)
        return method(config)

    def initialize(layer: Any, *args: Any, **kwargs: Any) -> None:
        stock(layer, *args, **kwargs | {"quant_config": config})

    config = _config(get_quant_method=get_quant_method, get_name=lambda: "compressed_tensors")
    with mock.patch.object(experts, "__init__", initialize):
        yield
