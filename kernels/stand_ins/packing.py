"""Lets SGLang's own quantization methods hold a case's base weights.

Stood in for are the parsed config of compressed-tensors' 4-bit experts, and on a CPU the card's capability, CUDA's
INT8 product, and Marlin's repacking, by its shapes alone.
"""

import contextlib
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ...cases.quantized import FORMATS, GROUP
from ...cases.types import Packing
from ..bridge.features import Absent, call, find, need, need_module
from .stubs import Stub
from .usage import note

_HOME = "sglang.srt.layers.quantization.compressed_tensors"
_SCHEMES = {"marlin": "CompressedTensorsWNA16MoE", "wna16": "CompressedTensorsWNA16TritonMoE"}
_BITS = 4
# Formats that SGLang reads with a package of the same name.
_PACKAGES = ("compressed_tensors", "gguf")


def require_package(method: str) -> None:
    if (package := method.replace("-", "_")) in _PACKAGES and not importlib.util.find_spec(package):
        advice = 'in the suite\'s folder, run pip install ".[quantized]"'
        raise Absent(f"this format needs {method}: {advice}", is_environment=True)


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
def _packed_experts(packing: str) -> Iterator[None]:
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


def _int8_product(
    left: Any, right: Any, left_scales: Any, right_scales: Any, out_dtype: Any, bias: Any = None
) -> Any:
    note("packed-weights")
    product = (left.float() @ right.float()) * left_scales.view(-1, 1) * right_scales.view(1, -1)
    return (product if bias is None else product + bias).to(out_dtype)


def parsed_config(packing: Packing) -> Any:
    """SGLang's own, as its loader would make it from config.json. None if that has no format."""
    if not ((form := FORMATS.get(packing)) and form.config):
        return None
    methods = need("QUANTIZATION_METHODS", "sglang.srt.layers.quantization")
    return methods[form.flag or form.config["quant_method"]].from_config(dict(form.config))


def building(packing: Packing) -> contextlib.AbstractContextManager[object]:
    """Build the model within it."""
    if packing in _SCHEMES:
        return _packed_experts(packing)
    if (form := FORMATS.get(packing)) and form.config:
        require_package(form.config["quant_method"])
        if not torch.cuda.is_available():
            need_module("sglang.srt.layers.quantization.w8a8_int8").int8_scaled_mm = _int8_product
            config = need("CompressedTensorsConfig", f"{_HOME}.compressed_tensors")
            return mock.patch.object(config, "_check_scheme_supported", lambda *_, **__: True)
        if not all(form.block) and not importlib.util.find_spec("sgl_kernel"):
            raise Absent(f"on a GPU, {packing} weights need sgl_kernel", is_environment=True)
    return contextlib.nullcontext()
