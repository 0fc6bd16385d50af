"""Says which matrix of the model each of an adapter's tensors belongs to."""

import re
from dataclasses import dataclass
from typing import Literal

from ...cases.adapter_files import template_of
from ...cases.inputs import BadInput
from ...cases.types import Model
from ...models.registry import sites
from ...models.sites import Part, Site
from .adapter_folder import AdapterFolder

LAYER = re.compile(r"(?<=\blayers\.)\d+(?=\.)")
_LORA = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.\w+)?(?:(?<!\.weight)\.weight)?")
# Towers and draft heads reuse the decoder's names.
_ELSEWHERE = re.compile(r"vis(ual|ion)|audio|\bmtp\b|\bindexer\b|projector")
_ALIASES = {
    **{"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "unembed_tokens": "lm_head"},
    **dict.fromkeys(("embeddings", "word_embeddings"), "embed_tokens"),
}
# A decoder that lacks one of these where the adapter has it is another model's.
_TELLING = re.compile(r"([qkvo]|gate|up|down|qkv|gate_up|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa")


@dataclass(frozen=True)
class Tensor:
    key: str
    site: Site
    parts: tuple[Part, ...]
    side: str
    rank: int
    alpha: float
    # How it covers the experts, if it does: one of them, all in a 3-D tensor, all as one, or as PEFT folds them.
    form: Literal["dense", "numbered", "packed", "shared", "peft"]
    # The module's own name, without an alias.
    name: str
    expert: int | None = None


def is_base_copy(key: str) -> bool:
    """PEFT saves the base weights of an embedding that it adapts."""
    return key.endswith((".base_layer.weight", ".base_layer.bias"))


class Matcher:
    def __init__(self, model: Model, folder: AdapterFolder) -> None:
        self._model, self._folder = model, folder
        self._sites: dict[int | None, list[Site]] = {}
        for site in sites(model):
            self._sites.setdefault(site.layer, []).append(site)
        self._alphas: dict[str, float] = {}

    def _foreign(self, key: str, reason: str) -> BadInput:
        return BadInput(f"the adapter {self._folder.path} is for another model: {key[:160]} {reason}")

    def _alpha(self, module: str) -> float:
        # One expert speaks for all, or a pattern of thousands of keys would be matched for each.
        template = template_of(f"{module}.")[0]
        if template not in self._alphas:
            self._alphas[template] = self._folder.alpha_of(module)
        return self._alphas[template]

    def _folded(self, key: str, module: str, side: str, candidates: list[Site]) -> Tensor:
        """Only the shapes of the pair say which of the experts' parameters it is for."""
        a, b = (self._folder.shapes.get(key.replace(f"lora_{side}", f"lora_{other}")) for other in "AB")
        if a is None or b is None:
            raise BadInput(
                f"the adapter {self._folder.path} is incomplete: {key[:160]} lacks its other matrix"
            )
        for site in candidates:
            if len(a) == len(b) == 2 and {a[1], b[0]} == {site.inputs, site.rows} and not a[0] % site.experts:
                alpha = self._alpha(f"{module.removesuffix('.base_layer')}.{site.module}")
                return Tensor(key, site, site.parts, side, a[0] // site.experts, alpha, "peft", site.module)
        raise self._foreign(
            key, f"has shape {list(self._folder.shapes[key])}, which fits none of the experts' matrices"
        )

    def _parts(self, name: str, candidates: list[Site]) -> tuple[Site, tuple[Part, ...]] | None:
        for site in candidates:
            if name == site.module and (site.fusable or len(site.parts) == 1):
                return site, site.parts
            # A non-gated expert's first matrix also goes by the gate's name.
            lone_gate = (
                name == "gate_proj" and site.experts and site.split == "outputs" and len(site.parts) == 1
            )
            if parts := tuple(part for part in site.parts if part.name == name or lone_gate):
                return site, parts
        return None

    def _measured(
        self, key: str, module: str, side: str, name: str, site: Site, parts: tuple[Part, ...]
    ) -> Tensor:
        shape, number = self._folder.shapes[key], template_of(key)[1]
        lead, matrix = shape[:-2], shape[-2:]
        width = site.inputs if side == "A" else sum(part.rows for part in parts)
        rank, found = (matrix if side == "A" else matrix[::-1]) if len(matrix) == 2 else (0, 0)
        leads = [()] if number or not site.experts else [(1,), (site.experts,)]
        grown = site.layer is None and self._folder.adds_a_token and found > width
        if lead not in leads or (found != width and not grown):
            needed = [*map(str, leads[-1]), *(("r", str(width)) if side == "A" else (str(width), "r"))]
            raise self._foreign(key, f"has shape {list(shape)}, and this model needs [{', '.join(needed)}]")
        if number and int(number) >= site.experts:
            raise self._foreign(key, f"is for expert {number}, and this model has {site.experts}")
        form: Literal["dense", "numbered", "packed", "shared"] = "numbered" if number else "dense"
        if lead:
            form = "shared" if lead == (1,) else "packed"
        return Tensor(
            key, site, parts, side, rank, self._alpha(module), form, name, int(number) if number else None
        )

    def match(self, key: str) -> Tensor | None:
        """None for a tensor that is not a LoRA matrix of anything that the reference knows."""
        found, numbered = _LORA.fullmatch(key), LAYER.search(key)
        if not found or key.endswith(".bias") or _ELSEWHERE.search(key):
            return None
        module, side, layer = found["module"], found["side"], int(numbered[0]) if numbered else None
        if layer not in self._sites:
            raise self._foreign(
                key, f"is for layer {layer}, and this model has {len(self._model.layers)} layers"
            )
        words = module.split(".")
        name = _ALIASES.get(words[-1], words[-1])
        scope = "experts" if "experts" in words else "shared" if "shared_expert" in module else ""
        candidates = [site for site in self._sites[layer] if site.name.rpartition(".")[0] == scope]
        if candidates and scope == "experts" and name in ("experts", "base_layer"):
            return self._folded(key, module, side, candidates)
        if place := self._parts(name, candidates):
            return self._measured(key, module, side, name, *place)
        if _TELLING.fullmatch(name) or scope == "experts":
            raise self._foreign(key, "is for a module that this model does not have there")
        return None
