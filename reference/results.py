"""What each site gives for a batch, unsharded: the formulas' values, with their bounds."""

from dataclasses import dataclass

import numpy as np

from ..cases import activations
from ..cases.activations import BASE
from ..cases.noise import Floats, Ints
from ..cases.types import ServingCase
from ..models.registry import family_of
from ..models.sites import Site
from . import formulas
from .bounds import Bounds


@dataclass(frozen=True)
class Result:
    value: Floats
    bound: Floats
    # What the base model gives.
    base: Floats
    base_bound: Floats

    @property
    def arrays(self) -> tuple[Floats, Floats, Floats, Floats]:
        return self.value, self.bound, self.base, self.base_bound


class Reference:
    def __init__(self, case: ServingCase) -> None:
        self.case, self._bounds = case, Bounds(case)

    def _adapters(self, step: int, site: Site) -> Ints:
        return activations.row_adapters(activations.batch_at(self.case, step), site)

    def _linear(self, adapters: Ints, site: Site, x: Floats) -> tuple[Floats, Floats]:
        value, bound = np.zeros((2, len(x), site.rows))
        for adapter in np.unique(adapters).tolist():
            own = adapters == adapter
            value[own] = np.hstack(formulas.linear(self.case, adapter, site, x[own]))
            bound[own] = np.hstack(self._bounds.linear(adapter, site, x[own]))
        return value, bound

    def dense(self, step: int, site: Site) -> Result:
        if site.name == "embed_tokens":
            x = activations.one_hot(activations.token_ids(self.case, step), site.inputs)
        else:
            x = activations.site_input(self.case, step, site)
        adapters = self._adapters(step, site)
        return Result(*self._linear(adapters, site, x), *self._linear(np.full_like(adapters, BASE), site, x))

    def experts(self, step: int, first: Site) -> Result:
        """The whole MoE layer, given the site of its first matrices."""
        x = activations.site_input(self.case, step, first)
        routing = activations.routing(self.case, step, first.layer)

        def mixture(adapters: Ints) -> tuple[Floats, Floats]:
            value = formulas.mixture(self.case, adapters, first, x, routing)
            return value, self._bounds.mixture(adapters, first, x, routing)

        adapters = self._adapters(step, first)
        return Result(*mixture(adapters), *mixture(np.full_like(adapters, BASE)))

    def absorbed(self, step: int, site: Site, half: str) -> Result:
        given, adapters = activations.absorbed(self.case, step, site)[half], self._adapters(step, site)
        value, bound = given.before.copy(), np.zeros_like(given.before)
        for adapter in np.unique(adapters).tolist():
            own, update = adapters == adapter, formulas.update(self.case, adapter, site, site.parts[0])
            value[own] += formulas.absorbed(update, half, given.inputs[own])
            bound[own] = self._bounds.absorbed(adapter, site, half, given.inputs[own], given.before[own])
        return Result(value, bound, given.before, np.zeros_like(bound))

    def _columns(self, site: Site, position: int) -> slice:
        if family_of(self.case.model).interleaved:
            return slice(position, None, len(site.parts))
        width = site.parts[position].rows
        return slice(position * width, (position + 1) * width)

    def hook(self, step: int, site: Site) -> Result:
        """What a MoE hook leaves in the base layer's output: [tokens, routes, rows]."""
        case, is_down = self.case, site.split == "inputs"
        routing = activations.routing(case, step, site.layer)
        before = activations.hook_output(case, step, site)
        inputs = activations.site_input(case, step, site).reshape(len(before), -1, site.inputs)
        value, bound = before.copy(), np.zeros_like(before)
        for adapter, expert, tokens, routes in formulas.routes_of(case, routing, self._adapters(step, site)):
            if adapter == BASE:
                continue
            # The down hook takes a row for each route, and applies the routing weights.
            x = inputs[tokens, routes if is_down else 0]
            weights = routing.weights[tokens, routes, None] if is_down else None
            for position, part in enumerate(site.parts):
                entries = (tokens, routes, self._columns(site, position))
                added = x @ formulas.update(case, adapter, site, part, expert).T
                value[entries] += added if weights is None else weights * added
                bound[entries] = self._bounds.hook(adapter, site, part, expert, x, weights, before[entries])
        return Result(value, bound, before, np.zeros_like(before))
