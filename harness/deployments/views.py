"""Folds an adapter of any depth onto a twin that has one layer of each kind.

Layers of one kind that the adapter treats alike share a twin layer. Where it treats them differently, it takes
several views, each an adapter of its own for the twin.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...cases.adapter_files import key_of, peft_expert_key, template_of
from ...cases.inputs import BadInput
from ...cases.types import Adapter, Model, Override, Stray
from ...models.registry import site_named, sites
from ...models.sites import Site
from .adapter_folder import AdapterFolder
from .adapter_keys import LAYER, Matcher, Tensor, is_base_copy

MOST_VIEWS = 6
_MOST_STRAYS = 64
_TWIN_WIDTH = 16


def outline(model: Model) -> Model:
    """The model with one layer of each kind."""
    return replace(model, layers=tuple(dict.fromkeys(model.layers)))


@dataclass
class View:
    # For each twin layer: the rank and alpha of each target. None stands for the embedding and the LM head.
    targets: dict[int | None, dict[str, tuple[int, float]]]
    # Fields of the adapter that its tensors decide.
    form: dict[str, object]
    renames: dict[str, str]
    experts: tuple[int, ...] = ()
    tensors: list[Tensor] = field(default_factory=list)

    @property
    def all_targets(self) -> dict[str, tuple[int, float]]:
        return {name: value for layer in self.targets.values() for name, value in layer.items()}


@dataclass
class GivenAdapter:
    name: str
    views: list[Adapter]
    # The tensors that each view stands for.
    tensors: list[list[Tensor]] = field(default_factory=list)
    # Stand-ins for tensors that the reference has no site for, each with the keys that it stands for.
    strays: dict[Stray, list[str]] = field(default_factory=dict)
    # Keys by the reason that nothing runs for them.
    unchecked: dict[str, list[str]] = field(default_factory=dict)
    base_copies: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()


def _expert_form(tensors: list[Tensor]) -> dict[str, object] | None:
    """None if the tensors mix forms in a way that a case cannot express."""
    outer = {t.form for t in tensors if (t.side == "A") == (t.site.split == "outputs")}
    inner = {t.form for t in tensors if (t.side == "A") != (t.site.split == "outputs")}
    if len(inner) != 1 or inner == {"shared"} or outer not in (inner, {"shared"}):
        return None
    plain_up = any(t.name == "up_proj" and len(t.site.parts) == 1 for t in tensors)
    return {"expert_format": inner.pop(), "shared_outer": outer == {"shared"}, "plain_up_name": plain_up}


class _Folder:
    def __init__(self, model: Model, folder: AdapterFolder) -> None:
        self._model, self._outline, self._folder = model, outline(model), folder

    def _twin_layer(self, layer: int | None) -> int | None:
        return None if layer is None else self._outline.layers.index(self._model.layers[layer])

    def _moved(self, key: str) -> str:
        depth = len(self._model.layers)
        return LAYER.sub(lambda found: str(self._twin_layer(min(int(found[0]), depth - 1))), key, count=1)

    def _own_key(self, tensor: Tensor, site: Site) -> str:
        if tensor.form == "peft":
            return peft_expert_key(site, tensor.side)
        name = site.module if len(tensor.parts) > 1 else tensor.parts[0].name
        if site.experts and len(site.parts) == 1 and site.split == "outputs" and tensor.name != "up_proj":
            name = "gate_proj"
        return key_of(site, name, tensor.side, "{}" if tensor.form == "numbered" else None)

    def _require_pairs(self, tensors: list[Tensor]) -> None:
        experts: dict[tuple[str, str], set[int | None]] = defaultdict(set)
        ranks: dict[str, int] = {}
        for tensor in tensors:
            experts[tensor.parts[0].target, tensor.side].add(tensor.expert)
        for tensor in tensors:
            other = experts[tensor.parts[0].target, "B" if tensor.side == "A" else "A"]
            if not other or not (tensor.expert is None or other & {None, tensor.expert}):
                raise BadInput(
                    f"the adapter {self._folder.path} is incomplete: {tensor.key[:160]} lacks its other matrix"
                )
            expected = ranks.setdefault(tensor.parts[0].target, tensor.rank)
            if not self._folder.config.get("rank_pattern"):
                expected = self._folder.config["r"]
            if tensor.rank != expected:
                raise BadInput(
                    f"in the adapter {self._folder.path}, {tensor.key[:160]} has rank {tensor.rank}, not {expected}"
                )

    def _piece(self, tensors: list[Tensor]) -> View | None:
        """One site of one layer. The experts' two sites count as one."""
        self._require_pairs(tensors)
        layer, first = self._twin_layer(tensors[0].site.layer), tensors[0].site
        form = _expert_form(tensors) if first.experts else {}
        fused = {len(t.parts) > 1 for t in tensors if len(t.site.parts) > 1 and t.form != "peft"}
        targets = {part.target: (t.rank, t.alpha) for t in tensors for part in t.parts}
        is_partial = first.comes_whole and len(targets) < len(first.parts)
        if form is None or len(fused) > 1 or is_partial:
            return None
        if fused and any(t.site.fusable for t in tensors):
            form["fused"] = fused.pop()
        distinct = {(t.site.name, t.name, t.side): t for t in tensors}.values()
        renames = {
            self._own_key(t, site_named(self._outline, layer, t.site.name)): template_of(self._moved(t.key))[
                0
            ]
            for t in distinct
        }
        experts = sorted({t.expert for t in tensors if t.expert is not None})
        some_experts = tuple(experts) if len(experts) < first.experts else ()
        return View({layer: targets}, form, renames, some_experts, tensors)

    def _joins(self, view: View, other: View, same_layer: bool) -> bool:
        """Whether one adapter can be both: it has one form, and adapts a target alike in all of its layers."""
        if any(view.form.get(name, value) != value for name, value in other.form.items()):
            return False
        if same_layer:
            return True
        union = view.all_targets | other.all_targets
        for layer, targets in (*view.targets.items(), *other.targets.items()):
            present = {
                part.target for site in sites(self._outline) if site.layer == layer for part in site.parts
            }
            if targets != {name: value for name, value in union.items() if name in present}:
                return False
        return True

    def _merged(self, pieces: Iterable[View], same_layer: bool) -> list[View]:
        views: list[View] = []
        for piece in pieces:
            view = next((view for view in views if self._joins(view, piece, same_layer)), None)
            if view is None:
                views.append(piece)
                continue
            for layer, targets in piece.targets.items():
                view.targets[layer] = view.targets.get(layer, {}) | targets
            view.form, view.renames = piece.form | view.form, piece.renames | view.renames
            view.experts = view.experts or piece.experts
            view.tensors += piece.tensors
        return views

    def _adapter(self, view: View) -> Adapter:
        folder, config, targets = self._folder, self._folder.config, view.all_targets
        names = config["target_modules"]
        if isinstance(names, list):
            # A list of full paths repeats each name for every layer and expert.
            names = sorted({re.sub(r"\d+", "", name): name for name in reversed(names)}.values())
        settings = {"target_modules": names} | {
            name: config[name] for name in ("use_dora",) if config.get(name)
        }
        first_side = next(iter(view.tensors)).side
        return Adapter(
            rank=config["r"],
            alpha=float(config["lora_alpha"]),
            targets=tuple(targets),
            layers=tuple(sorted(layer for layer in view.targets if layer is not None)),
            experts=view.experts,
            key_order=int(folder.is_pickled and first_side == "B"),
            renames=tuple((ours, theirs) for ours, theirs in view.renames.items() if ours != theirs),
            settings=tuple((name, json.dumps(value)) for name, value in settings.items()),
            adds_a_token=folder.adds_a_token,
            source="bin" if folder.is_pickled else "safetensors",
            rslora=bool(config.get("use_rslora")),
            rank_pattern=tuple(Override(name, r) for name, (r, _) in targets.items() if r != config["r"]),
            alpha_pattern=tuple(
                Override(name, a) for name, (_, a) in targets.items() if a != config["lora_alpha"]
            ),
            **view.form,  # type: ignore[arg-type]
        )

    def _add_strays(self, given: GivenAdapter, keys: list[str]) -> None:
        alike = defaultdict(list)
        for key in keys:
            alike[re.sub(r"\d+", "", key)].append(key)
        for position, same in enumerate(alike.values()):
            sizes = self._folder.shapes[same[0]][-2:]
            shape = tuple(size if size == self._folder.config["r"] else _TWIN_WIDTH for size in sizes)
            if position < _MOST_STRAYS:
                given.strays[Stray(self._moved(same[0]), shape)] = same
            else:
                given.unchecked.setdefault(f"past {_MOST_STRAYS} unknown modules", []).extend(same)

    def fold(self) -> GivenAdapter:
        folder, matcher = self._folder, Matcher(self._model, self._folder)
        given = GivenAdapter(str(folder.path), [], notes=folder.notes)
        grouped: dict[int | None, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        others = list[str]()
        for key in folder.shapes:
            if tensor := matcher.match(key):
                grouped[tensor.site.layer]["experts" if tensor.site.experts else tensor.site.name].append(
                    tensor
                )
            else:
                (given.base_copies if is_base_copy(key) else others).append(key)
        if not grouped:
            example = f", such as {others[0][:160]}" if others else ""
            raise BadInput(
                f"the adapter {folder.path} is empty or for another model: "
                f"none of its {len(others)} tensors{example} is a LoRA matrix of this one"
            )
        self._add_strays(given, others)
        layers = []
        for groups in grouped.values():
            pieces = []
            for tensors in groups.values():
                if piece := self._piece(tensors):
                    pieces.append(piece)
                else:
                    given.unchecked.setdefault("a mix of forms in one module", []).extend(
                        t.key for t in tensors
                    )
            layers += self._merged(pieces, same_layer=True)
        views = self._merged(layers, same_layer=False)
        for view in views[MOST_VIEWS:]:
            reason = f"past {MOST_VIEWS} ways of adapting a layer"
            given.unchecked.setdefault(reason, []).extend(tensor.key for tensor in view.tensors)
        given.views = [self._adapter(view) for view in views[:MOST_VIEWS]]
        given.tensors = [view.tensors for view in views[:MOST_VIEWS]]
        return given


def fold(model: Model, folder: AdapterFolder) -> GivenAdapter:
    return _Folder(model, folder).fold()
