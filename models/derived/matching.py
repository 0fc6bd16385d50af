"""Says which of a model's matrices an adapter's module is for. Trainers name them in many ways."""

import itertools
import re
from dataclasses import dataclass, replace
from typing import Literal

from ..family import Config
from ..keys import expert_of, is_elsewhere, layer_of
from ..projections import JOINED
from .anatomy import Anatomy, Matrix

Shape = tuple[int, ...]
_SAME = (
    {"w1", "gate_proj"},
    {"w3", "up_proj"},
    {"w2", "down_proj"},
    {"lm_head", "unembed_tokens"},
    {"embed_tokens", "embeddings", "word_embeddings"},
)
# By transformers' names.
FUSED = JOINED | {"in_proj_qkvz": ("in_proj_qkv", "in_proj_z")}
# A decoder that lacks one of these where the adapter has it is another model's.
_TELLING = re.compile(r"([qkvo]|gate|up|down|qkv|gate_up|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa")


class Foreign(Exception):
    """The module cannot be of this model. The message says why."""


@dataclass(frozen=True)
class Placement:
    # Each matrix, with those of its outputs that the module is for.
    pieces: tuple[tuple[Matrix, range], ...]
    # whole: one module of transformers'. folded: one parameter of all experts, as PEFT saves it.
    # PEFT has none of the others. numbered: one expert. packed: all experts in 3-D tensors.
    form: Literal["whole", "folded", "parts", "numbered", "packed"]

    @property
    def matrix(self) -> Matrix:
        return self.pieces[0][0]

    @property
    def outputs(self) -> int:
        return sum(len(rows) for _, rows in self.pieces)

    def shape(self, side: str, rank: int, is_shared: bool = False) -> Shape:
        """`is_shared` is for a packed side that all experts have in common."""
        experts = self.matrix.experts
        rank *= experts if self.form == "folded" else 1
        lead = (1 if is_shared else experts,) if self.form == "packed" else ()
        return (*lead, rank, self.matrix.inputs) if side == "A" else (*lead, self.outputs, rank)

    def rank_in(self, side: str, shape: Shape) -> int:
        rank = (0, 0, *shape)[-2 if side == "A" else -1]
        return rank // self.matrix.experts if self.form == "folded" else rank


def _words(path: str) -> list[str]:
    return [word for word in path.removesuffix(".weight").split(".") if word != "base_layer"]


def _common_ending(one: str, other: str) -> int:
    """How many last words two paths share."""
    alike = (a == b for a, b in zip(_words(one)[::-1], _words(other)[::-1], strict=False))
    return sum(itertools.takewhile(bool, alike))


def _scope(path: str) -> str:
    return "shared" if re.search(r"shared_(expert|mlp)", path) else "experts" if "experts" in path else ""


def source_layers(config: Config, depth: int) -> list[int]:
    """For each layer of the adapted model, the base model's layer that it is a copy of."""
    spans = config.get("layer_replication") or [(0, depth)]
    return [layer for start, end in spans for layer in range(start, min(end, depth))]


class Matcher:
    def __init__(self, anatomy: Anatomy, config: Config) -> None:
        """`config` is the adapter's."""
        self._sources = source_layers(config, len(anatomy.layer_kinds))
        self._by_layer: dict[int | None, list[Matrix]] = {}
        for matrix in anatomy.matrices.values():
            if not is_elsewhere(matrix.path):
                layer = layer_of(matrix.path)
                self._by_layer.setdefault(layer and layer.number, []).append(matrix)

    def _candidates(self, module: str) -> list[Matrix]:
        if not (layer := layer_of(module)):
            return self._by_layer.get(None, [])
        if layer.number >= len(self._sources):
            raise Foreign(f"is for layer {layer.number}, and this model has {len(self._sources)} layers")
        own = [
            m for m in self._by_layer.get(self._sources[layer.number], []) if _scope(m.path) == _scope(module)
        ]
        return [replace(m, path=found.moved_to(layer.number)) for m in own if (found := layer_of(m.path))]

    def _pieces(self, module: str, name: str, candidates: list[Matrix]) -> list[tuple[Matrix, range]]:
        def named(wanted: str) -> Matrix | None:
            names = next((same for same in _SAME if wanted in same), {wanted})
            found = [m for m in candidates if _words(m.path)[-1] in names]
            return max(found, key=lambda m: _common_ending(module, m.path), default=None)

        if (whole := named(name)) and whole.interleaves:
            # Outside PEFT's own form, trainers write the gate's rows and then the up half's.
            return [(whole, range(half, whole.outputs, 2)) for half in (0, 1)]
        if whole:
            return [(whole, range(whole.outputs))]
        parts = [named(part) for part in FUSED.get(name, ())]
        if parts and all(parts):
            return [(part, range(part.outputs)) for part in parts if part]
        half = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}.get(name)
        if half is not None and (both := named("gate_up_proj")):
            size = both.outputs // 2
            rows = range(half, 2 * size, 2) if both.interleaves else range(half * size, (half + 1) * size)
            return [(both, rows)]
        # A non-gated expert's first matrix also goes by the gate's name.
        if half == 0 and _scope(module) == "experts" and (lone := named("up_proj")):
            return [(lone, range(lone.outputs))]
        # The parts of a state-space layer's input projection are as wide as its output projection's input.
        stacked, last = named("in_proj_qkv") or named("in_proj"), named("out_proj")
        if stacked and last:
            width, key = last.inputs, (stacked.outputs - last.inputs) // 2
            spans = {"in_proj_q": (0, key), "in_proj_k": (key, key), "in_proj_v": (2 * key, width)}
            if name in (spans := spans | {"gate_proj": (0, width), "x_proj": (width, width)}):
                return [(stacked, range(spans[name][0], sum(spans[name])))]
        return []

    def _folded(self, candidates: list[Matrix], a: Shape, b: Shape) -> Placement:
        """Only the shapes of the pair say which of the experts' parameters it is for."""
        sides = (a[-1], b[0])
        # PEFT's releases differ in which side takes the inputs.
        for wanted in (sides, sides[::-1]):
            for bank in candidates:
                if (bank.inputs, bank.outputs) == wanted and bank.experts:
                    return Placement(((bank, range(bank.outputs)),), "folded")
        raise Foreign(f"has shape {list(a)}, which fits none of the experts' matrices")

    def place(self, module: str, a: Shape, b: Shape) -> Placement | None:
        """None for a module that is no part of the language model, as transformers builds it."""
        if is_elsewhere(module):
            return None
        candidates, name = self._candidates(module), _words(module)[-1]
        if name == "experts" and candidates:
            return self._folded(candidates, a, b)
        if not (pieces := self._pieces(module, name, candidates)):
            if _TELLING.fullmatch(name) or _scope(module) == "experts":
                raise Foreign("is for a module that this model does not have there")
            return None
        (matrix, rows), expert = pieces[0], expert_of(f"{module}.")
        if matrix.experts and expert is not None and expert >= matrix.experts:
            raise Foreign(f"is for expert {expert}, and this model has {matrix.experts}")
        if matrix.experts:
            return Placement(tuple(pieces), "packed" if expert is None else "numbered")
        return Placement(
            tuple(pieces), "whole" if len(pieces) == 1 and len(rows) == matrix.outputs else "parts"
        )
