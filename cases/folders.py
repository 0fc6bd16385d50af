"""A case's model and adapters as the folders that SGLang reads."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..models.published import unquantized
from ..models.registry import hf_config
from . import launches, quantized
from .adapter_files import adapter_config, adapter_tensors
from .model_files import checkpoint
from .types import ArchitectureCase, EngineCase, Flaw, ServingCase

ADAPTER_CONFIG, MODEL_WEIGHTS = "adapter_config.json", "model.safetensors"


class Stored(NamedTuple):
    values: NDArray[Any]
    # The name of a torch dtype.
    dtype: str


Tensors = dict[str, Stored]


class Folder(NamedTuple):
    """Files by their names. The folder's own weights are the last."""

    texts: dict[str, bytes]
    weights: dict[str, Tensors]

    @property
    def own_weights(self) -> Tensors:
        return list(self.weights.values())[-1]


def weights_file(is_pickled: bool) -> str:
    return "adapter_model.bin" if is_pickled else "adapter_model.safetensors"


def _json(document: object) -> bytes:
    return json.dumps(document).encode()


def _in_float32(tensors: Iterable[tuple[str, NDArray[Any]]]) -> Tensors:
    return {key: Stored(values, "float32") for key, values in tensors}


def of_model(case: ServingCase) -> Folder:
    saved = (one for name, weight in checkpoint(case).items() for one in quantized.saved(case, name, weight))
    weights = {name: Stored(values, dtype) for name, values, dtype in saved}
    config = hf_config(case.model, case.server.dtype)
    if (form := quantized.format_of(case.model)) and form.config:
        config["quantization_config"] = form.config
    if isinstance(case, EngineCase) and case.engine.role == "embeds":
        # The route that classifies takes each entry of an embedding for a class.
        config["id2label"] = {number: str(number) for number in range(case.model.hidden)}
    return Folder({"config.json": _json(config)}, {MODEL_WEIGHTS: weights})


def of_adapter(case: ServingCase, index: int, flaw: Flaw | None = None) -> Folder:
    adapter = case.adapters[index]
    config = adapter_config(case.model, adapter)
    if flaw == "rank-too-large":
        config["r"] = case.server.max_rank + 1
    if flaw == "dora":
        config["use_dora"] = True
    texts = {ADAPTER_CONFIG: _json(config)}
    if adapter.lists_base_tokens:
        texts["added_tokens.json"] = _json({"<pad>": 0, "<last>": case.model.vocab - 1})
    if flaw == "added-tokens" or adapter.adds_a_token:
        texts["added_tokens.json"] = _json({"<new>": case.model.vocab})
    if flaw == "missing-file":
        return Folder(texts, {})
    dtype = "float32" if adapter.stored_as_float32 else case.server.dtype
    tensors = {
        key: Stored(values, dtype) for key, values in adapter_tensors(case, index, stored=True).items()
    }
    return Folder(texts, {weights_file(adapter.source == "bin"): tensors})


def of_saved_model(case: ArchitectureCase, updates: int = 0) -> Folder:
    """A twin that serves has plain weights. A start-up has none, and keeps their true format."""
    config = launches.parsed(case.config)
    texts = {"config.json": _json(config if case.kind.allocates_only else unquantized(config))}
    texts |= {name: text.encode() for name, text in case.model_files}
    is_outdated = case.updated and not updates
    weights = _in_float32(launches.values_of(case.seed ^ is_outdated, case.checkpoint))
    return Folder(texts, {MODEL_WEIGHTS: weights} if weights else {})


def of_saved_adapter(case: ArchitectureCase, index: int) -> Folder:
    """At a start-up, its files of weights are there and empty."""
    adapter, has_values = case.adapters[index], not case.kind.allocates_only
    texts, weights = {ADAPTER_CONFIG: adapter.config.encode(adapter.encoding)}, {}
    if adapter.adds_a_token:
        texts["added_tokens.json"] = _json({"<new>": launches.text_config(case)["vocab_size"]})
    if other := adapter.other_file:
        weights[other.name] = _in_float32(launches.values_of(case.seed, other.tensors if has_values else ()))
        if other.is_indexed:
            texts["model.safetensors.index.json"] = _json({"weight_map": {"": other.name}})
    own = launches.adapter_values(case, index) if has_values else {}
    return Folder(texts, weights | {weights_file(adapter.is_pickled): _in_float32(own.items())})
