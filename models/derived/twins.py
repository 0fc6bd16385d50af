"""A twin: a model's first layers, as many as show every kind, at their true widths or at small ones."""

import functools

from ..family import Config
from ..published import MOST_LAYERS, CannotBuild
from . import anatomy, configs, shrinking

# Each layer costs time, and adds to the rounding error.
MOST_TWIN_LAYERS = 16


class Derived:
    """A model of any architecture, from its completed config."""

    def __init__(self, config: Config, stages: int = 1) -> None:
        """Each of a pipeline's `stages` needs a layer."""
        if shrinking.depth_of(config) > MOST_LAYERS:
            raise CannotBuild(f"a model of more than {MOST_LAYERS} layers")
        self.config, self.whole = config, anatomy.of(config)
        kinds = self.whole.layer_kinds
        firsts = [kinds.index(kind) for kind in set(kinds)]
        last = max((first for first in firsts if first < MOST_TWIN_LAYERS), default=0)
        self.depth = min(max(last + 1, shrinking.fewest_layers(config), stages), len(kinds))

    @functools.cached_property
    def shallow(self) -> anatomy.Anatomy:
        return anatomy.of(shrinking.first_layers(self.config, self.depth))

    def narrow(self, ranks: int) -> anatomy.Anatomy:
        return anatomy.of(configs.for_twin(shrinking.narrowed(self.shallow.config, ranks)))
