"""Carries an adapter over to a twin. Its keys, ranks and config stay, and its layers move into the twin's."""

import contextlib
import functools
import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field

from ...cases.types import SavedAdapter, SavedTensor
from ..family import Config
from ..keys import (
    as_lora,
    expert_of,
    for_any_expert,
    is_base_copy,
    is_elsewhere,
    layer_of,
    module_name,
    pairs_among,
    with_copies,
)
from . import settings
from .anatomy import Anatomy, magnitude
from .matching import Foreign, Matcher, Placement, Shape, source_layers
from .twins import Derived

MOST_VIEWS = 6
# Every dtype holds these exactly, and no other weight comes near them.
MARKERS = range(8192, 16384, 64)
_WIDEST_STRAY = 16


class Unfit(Exception):
    """The files are no adapter of this model. The message completes "the adapter ..."."""


@dataclass(frozen=True)
class Pair:
    """A module's A and B."""

    keys: tuple[str, str]
    placement: Placement
    rank: int
    alpha: float


@dataclass
class View:
    """Some of an adapter's layers, as one adapter of the twin."""

    # By the twin's layer, the adapter's that it holds.
    layers: dict[int, int] = field(default_factory=dict)
    # The adapter's keys that it answers for.
    keys: list[str] = field(default_factory=list)


def _layer(key: str) -> int | None:
    layer = layer_of(key)
    return layer.number if layer and not is_elsewhere(key) else None


def _moved(key: str, number: int | None) -> str:
    layer = layer_of(key)
    return layer.moved_to(number) if layer and number is not None else key


class Carried:
    def __init__(
        self, model: Derived, config: Config, shapes: dict[str, Shape], adds_a_token: bool = False
    ) -> None:
        # Trainers save these for a matrix that the model lacks, and ZeRO-3 for one that it has not gathered.
        self.empty = {key: shape for key, shape in shapes.items() if 0 in shape}
        shapes = {key: shape for key, shape in shapes.items() if key not in self.empty}
        self._model, self.config, self._shapes, self.adds_a_token = model, config, shapes, adds_a_token
        self.pairs: dict[str, Pair] = {}
        self.base_copies = [key for key in shapes if is_base_copy(key)]
        self._read_pairs()
        placed = {key for pair in self.pairs.values() for key in pair.keys}
        # Not LoRA matrices of the language model. All that can be asked is whether the server keeps them.
        self.strays = [key for key in shapes if key not in placed and not is_base_copy(key)]
        self.beyond_the_twin: list[str] = []
        self.views = self._share_out()

    def _pair(self, matcher: Matcher, module: str, a: str, b: str) -> Pair | None:
        placement = matcher.place(module, self._shapes[a], self._shapes[b])
        if placement is None:
            return None
        rank, alpha = settings.rank_and_alpha(self.config, settings.path_for_patterns(module, placement))
        for side, key in zip("AB", (a, b), strict=True):
            shape = self._shapes[key]
            found = placement.rank_in(side, shape)
            needed = placement.shape(side, found, is_shared=shape[0] == 1)
            shape = shape[1:] if placement.form == "numbered" and shape[:-2] == (1,) else shape
            has_grown = self.adds_a_token and _layer(key) is None and math.prod(shape) > math.prod(needed)
            if shape != needed and not has_grown and placement.form != "folded":
                raise Foreign(f"has shape {list(shape)}, and this model needs {list(needed)}")
            if found != rank:
                raise Unfit(f"does not fit its own config: {key[:160]} has rank {found}, not {rank}")
        return Pair((a, b), placement, rank, alpha)

    def _read_pairs(self) -> None:
        matcher, alike = Matcher(self._model.whole, self.config), dict[object, Pair | None]()
        emptied = pairs_among(self.empty)
        for module, (a, b) in pairs_among(self._shapes).items():
            key = a or b or ""
            try:
                if a is None or b is None:
                    if matcher.place(module, self._shapes[key], self._shapes[key]) and module not in emptied:
                        raise Unfit(f"is incomplete: {key[:160]} lacks its other matrix")
                    continue
                # One expert speaks for all, or a pattern would be matched thousands of times.
                same = (for_any_expert(module), self._shapes[a], self._shapes[b])
                first = alike.get(same)
                if first is None or (expert_of(module) or 0) >= first.placement.matrix.experts:
                    first = alike[same] = self._pair(matcher, module, a, b)
            except Foreign as reason:
                raise Unfit(f"is for another model: {key[:160]} {reason}") from None
            if first:
                self.pairs[module] = Pair((a, b), first.placement, first.rank, first.alpha)

    def _twin_config(self) -> Config:
        config, depth = dict(self.config), self._model.depth
        layers = len(self._model.whole.layer_kinds)
        if config.get("layer_replication"):
            repeats = source_layers(config, layers) != list(range(layers))
            config["layer_replication"] = [[0, depth], [0, 1]] if repeats else [[0, depth]]
        return config

    def _share_out(self) -> list[View]:
        """Layers of one kind that the adapter treats alike need only one place in the twin."""
        kinds = self._model.whole.layer_kinds
        own = [kinds[source] for source in source_layers(self.config, len(kinds))]
        places = [kinds[source] for source in source_layers(self._twin_config(), self._model.depth)]
        values = {key: (pair.rank, pair.alpha) for pair in self.pairs.values() for key in pair.keys}
        by_layer: dict[int | None, list[str]] = defaultdict(list)
        for key in (*values, *self.strays, *self.empty):
            by_layer[_layer(key)].append(key)
        views, homes = [View(keys=by_layer.pop(None, []))], dict[object, View]()
        for number, keys in sorted((n, keys) for n, keys in by_layer.items() if n is not None):
            kind = own[min(number, len(own) - 1)]
            treatment = (kind, frozenset((_moved(key, 0), values.get(key)) for key in keys))
            fitting = [place for place, other in enumerate(places) if other == kind]
            if number in fitting and number not in views[0].layers:
                free = [(views[0], number)]
            elif treatment in homes:
                homes[treatment].keys += keys
                continue
            else:
                spare = [View()] if len(views) < MOST_VIEWS else []
                free = [(v, place) for v in (*views, *spare) for place in fitting if place not in v.layers]
            if not free:
                self.beyond_the_twin += keys
                continue
            view, place = free[0]
            if not any(view is other for other in views):
                views.append(view)
            view.layers[place] = number
            view.keys += keys
            homes.setdefault(treatment, view)
        return views

    def is_for_the_model(self, key: str) -> bool:
        with contextlib.suppress(Foreign):
            lora = as_lora(key)
            return not lora or bool(Matcher(self._model.whole, self.config).place(lora.module, (0,), (0,)))
        return False

    def _shrunk(self, key: str, shape: Shape, twin: Anatomy) -> Shape:
        """Its sides shrink as those of the parameters that have the most like name."""
        name = ".".join(module_name(key).split(".")[-2:]).removesuffix(".bias")
        shallow, widths = self._model.shallow, dict[int, int]()
        for parameter in sorted(
            twin.shapes.keys() & shallow.shapes.keys(), key=lambda one: (name in one, one)
        ):
            widths |= dict(zip(shallow.shapes[parameter], twin.shapes[parameter], strict=False))
        widths[self.config["r"]] = self.config["r"]
        return tuple(widths.get(side, min(side, _WIDEST_STRAY)) for side in shape)

    def beside(self, twin: Anatomy, shapes: dict[str, Shape]) -> tuple[SavedTensor, ...]:
        """Another file's tensors, as far as the twin has their layers."""
        shrunk = functools.cache(lambda key, shape: self._shrunk(key, shape, twin))
        kept = (key for key in shapes if (layer := layer_of(key)) is None or layer.number < self._model.depth)
        return tuple(with_copies(SavedTensor(key, shrunk(for_any_expert(key), shapes[key])) for key in kept))

    def _stray(self, key: str, place: int | None, twin: Anatomy) -> SavedTensor:
        shape = self._shrunk(key, self._shapes[key], twin)
        if is_base_copy(key):
            return SavedTensor(key, shape)
        names = sorted({module_name(stray) for stray in self.strays})
        return SavedTensor(
            _moved(key, place), shape, "constant", MARKERS[names.index(module_name(key)) % len(MARKERS)]
        )

    def _with_true_patterns(self, config: Config, wanted: dict[str, tuple[int, float]]) -> Config:
        """Where a layer has moved, its patterns may no longer match it."""
        if all(settings.rank_and_alpha(config, path) == values for path, values in wanted.items()):
            return config
        for position, (pattern, default) in enumerate(
            (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
        ):
            own = {path: values[position] for path, values in wanted.items()}
            config[pattern] = {
                re.escape(path): value for path, value in own.items() if value != config[default]
            }
        return config

    def on(self, twin: Anatomy, view: View) -> SavedAdapter:
        config, vocab = self._twin_config(), max(m.inputs for m in twin.matrices.values() if m.is_table)
        if tokens := config.get("alora_invocation_tokens"):
            config["alora_invocation_tokens"] = [token % vocab for token in tokens]
        matcher = Matcher(twin, config)
        places: dict[int | None, int] = {number: place for place, number in view.layers.items()}
        is_first = view is self.views[0]

        def is_here(key: str) -> bool:
            return is_first if _layer(key) is None else _layer(key) in places

        tensors, wanted = dict[str, SavedTensor](), dict[str, tuple[int, float]]()
        for module, pair in self.pairs.items():
            if not is_here(module):
                continue
            place = places.get(_layer(module))
            moved, placement = _moved(module, place), pair.placement
            if placement.form == "folded":
                bank = twin.matrices[_moved(placement.matrix.path, place)]
                small: Placement | None = Placement(((bank, range(bank.outputs)),), "folded")
            else:
                small = matcher.place(moved, (), ())
            assert small
            wanted[settings.path_for_patterns(moved, small)] = (pair.rank, pair.alpha)
            # The update is about half as large as what the module puts out. A and B share what its scale asks for.
            scale = pair.alpha / (math.sqrt(pair.rank) if config.get("use_rslora") else pair.rank)
            first = magnitude(scale)
            sizes = (
                first * (1 if small.matrix.is_table else magnitude(small.matrix.inputs)),
                magnitude(pair.rank * (scale * first) ** 2),
            )
            for side, key, size in zip("AB", pair.keys, sizes, strict=True):
                shape = small.shape(side, pair.rank, is_shared=self._shapes[key][0] == 1)
                lead = (1,) if len(self._shapes[key]) > len(shape) else ()
                tensors[key] = SavedTensor(_moved(key, place), lead + shape, "noise", size)
        for key in (*self.strays, *self.base_copies):
            tower = layer_of(key) if is_elsewhere(key) else None
            if is_here(key) and not (tower and tower.number > 1):
                tensors[key] = self._stray(key, places.get(_layer(key)), twin)
        for key in filter(is_here, self.empty):
            tensors[key] = SavedTensor(_moved(key, places.get(_layer(key))), self.empty[key])
        text = json.dumps(self._with_true_patterns(config, wanted))
        return SavedAdapter(text, tuple(with_copies(tensors.values())), adds_a_token=self.adds_a_token)
