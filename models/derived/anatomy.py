"""A model's modules and its checkpoint, as transformers builds them from the config. No weight is allocated."""

import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import core_model_loading, modeling_utils
from transformers.pytorch_utils import Conv1D

from ...cases.types import SavedTensor
from ..family import Config
from ..keys import is_elsewhere, layer_of, with_copies
from . import configs, shrinking

_ROUTER = re.compile(r"(.*\.)?(gate|router)(\.(layer|proj|classifier|wg))?\.weight")
# They would change a router's picks. SGLang also leaves out the bias of some models' LM head.
_LEFT_AT_ZERO = re.compile(r"correction_bias|expert_bias|(router|lm_head)\.bias")
_TOP_K = re.compile(r"num_experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k")


@dataclass(frozen=True)
class Matrix:
    """What an adapter can be on: a linear layer, an embedding table, or one weight of all of a layer's experts."""

    # Of the module, or of the experts' parameter.
    path: str
    inputs: int
    outputs: int
    experts: int = 0
    is_table: bool = False
    # The gate's and the up half's outputs alternate.
    interleaves: bool = False


def _matrices_of(path: str, module: Any) -> list[Matrix]:
    if isinstance(module, torch.nn.Linear):
        return [Matrix(path, module.in_features, module.out_features)]
    if isinstance(module, Conv1D):
        return [Matrix(path, *module.weight.shape)]
    if isinstance(module, torch.nn.Embedding):
        return [Matrix(path, module.num_embeddings, module.embedding_dim, is_table=True)]
    found = []
    for name, weight in module.named_parameters(recurse=False):
        if weight.dim() == 3 and path.endswith(".experts"):
            experts, outputs, inputs = weight.shape
            sides = (outputs, inputs) if is_transposed(module) else (inputs, outputs)
            interleaves = name == "gate_up_proj" and not getattr(module, "is_concatenated", True)
            found.append(Matrix(f"{path}.{name}", *sides, experts, interleaves=interleaves))
        elif weight.dim() == 2 and _ROUTER.fullmatch(f"{path}.{name}"):
            found.append(Matrix(f"{path}.{name}", *weight.shape[::-1]))
    return found


def is_transposed(experts: Any) -> bool:
    """Whether an expert's matrices have a row for each input."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    return bool(experts.down_proj.shape[1] * 2 == experts.gate_up_proj.shape[2])


def magnitude(inputs: float) -> float:
    """The size of entries that keep a row's length through a product: a power of two, which every dtype holds."""
    return float(2.0 ** -round(math.log2(max(inputs, 2.0**-40)) / 2))


class Anatomy:
    def __init__(self, config: Config) -> None:
        self.config = config
        with configs.asking_transformers("build the model"):
            self._model = self.on_meta()
            found = (m for pair in self._model.named_modules() for m in _matrices_of(*pair))
            self.matrices = {matrix.path: matrix for matrix in found}
        self.shapes = {name: tuple(value.shape) for name, value in self._model.state_dict().items()}

    def on_meta(self) -> Any:
        with torch.device("meta"):
            return configs.model_class(configs.architecture_of(self.config))(configs.as_object(self.config))

    def is_turned(self, matrix: Matrix) -> bool:
        """Whether its weight has a row for each input."""
        if matrix.experts:
            return is_transposed(self._model.get_submodule(matrix.path.rpartition(".")[0]))
        return matrix.is_table or isinstance(dict(self._model.named_modules()).get(matrix.path), Conv1D)

    @functools.cached_property
    def layer_kinds(self) -> list[object]:
        """Equal for layers that are built alike."""
        shapes: dict[int, list[object]] = {}
        for name, shape in self.shapes.items():
            if (layer := layer_of(name)) and not is_elsewhere(name):
                shapes.setdefault(layer.number, []).append((layer.after, shape))
        settings = dict(enumerate(shrinking.per_layer_settings(self.config)))
        return [(tuple(shapes[number]), settings.get(number)) for number in sorted(shapes)]

    @functools.cached_property
    def top_k(self) -> int:
        """The experts that each token goes to."""
        text = configs.text_of(self.config)
        return next((value for key, value in text.items() if _TOP_K.fullmatch(key) and type(value) is int), 0)

    def _saved(self, key: str, value: torch.Tensor) -> SavedTensor:
        shape = tuple(value.shape)
        text = configs.text_of(self.config)
        if not value.is_floating_point() or _LEFT_AT_ZERO.search(key):
            return SavedTensor(key, shape, "constant", 0)
        if self.top_k and len(shape) == 2 and _ROUTER.fullmatch(key):
            return SavedTensor(key, shape, "router", self.top_k)
        if bound := re.search(r"_(min|max)$", key):
            return SavedTensor(key, shape, "constant", 0 if bound[1] == "min" else 64)
        if key.endswith("sinks"):
            # They then draw no attention, and SGLang's backend for the CPU has none.
            return SavedTensor(key, shape, "constant", -1024)
        if key.endswith(("bias", "A_log")):
            return SavedTensor(key, shape, "noise", 0.25)
        if len(shape) < 2 or "norm" in key.rpartition(".")[0].rpartition(".")[2]:
            return SavedTensor(key, shape, "scale")
        if re.search(r"embed\w*\.weight|wte|wpe", key) and len(shape) == 2:
            is_tied = text.get("tie_word_embeddings") or self.config.get("tie_word_embeddings")
            return SavedTensor(key, shape, "noise", 2 * magnitude(shape[1]) if is_tied else 1)
        # A fan-in that is too large only makes the outputs smaller, so the experts' orientation can stay open.
        inputs = max(shape[1:]) if "experts" in key else math.prod(shape[1:])
        return SavedTensor(key, shape, "noise", magnitude(inputs))

    @functools.cached_property
    def checkpoint(self) -> tuple[SavedTensor, ...]:
        """The base weights, under the keys that `save_pretrained` writes."""
        with configs.asking_transformers("save the model"):
            state = modeling_utils.remove_tied_weights_from_state_dict(self._model.state_dict(), self._model)
            state = core_model_loading.revert_weight_conversion(self._model, state)
        published = configs.corrections("checkpoint", self.config.get("model_type"))
        for old, new in published.get("renamed", {}).items():
            state = {re.sub(old, new, key): value for key, value in state.items()}
        if turned := published.get("transposed"):
            state |= {key: value.mT for key, value in state.items() if re.search(turned, key)}
        return tuple(with_copies(self._saved(key, value) for key, value in state.items()))

    @property
    def without_towers(self) -> tuple[SavedTensor, ...]:
        """The checkpoint, as far as a prompt of text needs it."""
        return tuple(tensor for tensor in self.checkpoint if not is_elsewhere(tensor.key))


@functools.lru_cache(maxsize=8)
def _of_text(text: str) -> Anatomy:
    return Anatomy(json.loads(text))


def of(config: Config) -> Anatomy:
    return _of_text(json.dumps(config))
