"""How far a correct low-precision result may lie from each formula's value.

Each count is the most roundings that any order of work could make there. None is tuned to a backend.
"""

from dataclasses import replace

import numpy as np

from ..cases.activations import BASE, Routing
from ..cases.noise import SIGNIFICAND_BITS, Floats, Ints
from ..cases.quantized import FORMATS, Format, rounds_inputs
from ..cases.types import ServingCase
from ..cases.weights import base_weight, bias, low_rank, of_expert
from ..models.registry import family_of, site_named
from ..models.sites import Part, Site
from .formulas import routes_of
from .rounding import Bounded, activate

# No kernel cuts a sum into pieces shorter than this. Each piece may be rounded as it is added.
_SHORTEST_PIECE = 32
# Both factors of a product may be cast on their way in.
_OPERANDS = 2
# A finished product or sum is stored.
_RESULT = 1
# x @ A.T is cast again as B's operand. The product is rounded before and after scaling, and with a routing weight.
_EXPANSION = 4
# A routing weight is cast, and so is its product with the expert's output.
_WEIGHTING = 2
# The router's float32 softmax takes an addition for each expert, and at most this many other operations.
_SOFTMAX = 16
# A route's base term and its adapter's term may each be added to the token's sum on their own.
_TERMS_OF_A_ROUTE = 2
# An update is cast to the output's type, and then added to it.
_ADDING_IN_PLACE = 2
# SGLang's base MoE kernel and its virtual-experts kernel each cast a float32 model's results to float16.
_CASTS_TO_FLOAT16 = 2


def _longest_sum(matrix: Floats) -> int:
    return int(np.count_nonzero(matrix, axis=1).max())


def _in_8_bits(x: Bounded, form: Format) -> Bounded:
    """A product with such weights scales its input so that the largest value is the type's, and rounds it."""
    size = np.abs(x.value) + x.error
    largest = size.max(axis=-1, keepdims=True)
    # A row's largest value loses only what float32 does on the way there and back, if the row sets the scale.
    is_kept = (x.error == 0) & ((size == 0) | ((size == largest) & any(form.block)))
    # FP8 has 4 bits, and its gaps end at 2**-9. INT8 has 127 equal steps.
    rounding = largest / 254 if form.levels == "int8" else size / 16 + largest * 2.0**-10 / 448
    return replace(x, error=x.error + np.where(is_kept, size * 2.0**-20, rounding))


class Bounds:
    def __init__(self, case: ServingCase) -> None:
        self.case = case
        self.bits = SIGNIFICAND_BITS[case.server.dtype]

    def _ranks(self, site: Site) -> int:
        """How many ranks each add a piece to the site's sums."""
        return self.case.layout.tp if site.split == "inputs" else 1

    def _with_float16_allowance(self, site: Site, result: Bounded) -> Bounded:
        """The one allowance that is made for SGLang, and not for arithmetic."""
        if not site.experts or self.case.server.dtype != "float32":
            return result
        whole = result.settled() if self._ranks(site) == 1 else result
        return replace(result, error=whole.rounded(SIGNIFICAND_BITS["float16"], _CASTS_TO_FLOAT16).error)

    def _two_products(self, site: Site, a: Floats, b: Floats, scale: float, x: Bounded) -> Bounded:
        terms, rank = _longest_sum(a), len(a)
        pieces = min(terms, max(self._ranks(site), -(-a.shape[1] // _SHORTEST_PIECE)))
        narrow = x.through(a).rounded(self.bits, _OPERANDS + pieces, terms)
        wide = narrow.through(b * scale).rounded(self.bits, _EXPANSION + rank // _SHORTEST_PIECE, rank)
        return self._with_float16_allowance(site, wide)

    def _update(self, adapter: int, site: Site, part: Part, expert: int | None, x: Bounded) -> Bounded | None:
        lora = None if adapter == BASE else low_rank(self.case, adapter, site, part)
        if lora is None:
            return None
        return self._two_products(site, of_expert(lora.a, expert), of_expert(lora.b, expert), lora.scale, x)

    def _part(self, adapter: int, site: Site, part: Part, expert: int | None, x: Bounded) -> Bounded:
        weight = of_expert(base_weight(self.case, site, part), expert)
        is_rounded = rounds_inputs(self.case.model) and site.layer is not None
        base_input = _in_8_bits(x, FORMATS[self.case.model.packing]) if is_rounded else x
        total = base_input.through(weight).rounded(self.bits, _OPERANDS + _RESULT, _longest_sum(weight))
        total = self._with_float16_allowance(site, total)
        if (offset := bias(self.case, site, part)) is not None:
            total = (total + Bounded.given(offset)).rounded(self.bits, _RESULT)
        if update := self._update(adapter, site, part, expert, x):
            total += update
        return self._with_float16_allowance(site, total.rounded(self.bits, _RESULT + self._ranks(site)))

    def linear(self, adapter: int, site: Site, x: Floats) -> list[Floats]:
        given = Bounded.given(x)
        return [self._part(adapter, site, part, None, given).error for part in site.parts]

    def mixture(self, adapters: Ints, first: Site, x: Floats, routing: Routing) -> Floats:
        model = self.case.model
        down = site_named(model, first.layer, "experts.down_proj")
        value, error, magnitude = np.zeros((3, len(x), down.rows))
        grain = np.inf
        for adapter, expert, tokens, routes in routes_of(self.case, routing, adapters):
            given = Bounded.given(x[tokens])
            halves = [self._part(adapter, first, part, expert, given).settled() for part in first.parts]
            inner = activate(family_of(model).activation, halves, self.bits)
            output = self._part(adapter, down, down.parts[0], expert, inner)
            output = output.scaled(routing.weights[tokens, routes, None])
            output = output.rounded(self.bits, _WEIGHTING, model.experts + _SOFTMAX)
            value[tokens] += output.value
            error[tokens] += output.error
            magnitude[tokens] += output.magnitude
            grain = min(grain, output.grain)
        # Route by route, and then rank by rank.
        additions = _TERMS_OF_A_ROUTE * model.top_k + self.case.layout.tp
        total = Bounded(value, error, magnitude, grain)
        if model.routed_scale != 1:
            total, additions = total.scaled(np.array([model.routed_scale])), additions + _RESULT
        return total.rounded(self.bits, additions).error

    def hook(
        self,
        adapter: int,
        site: Site,
        part: Part,
        expert: int,
        x: Floats,
        weights: Floats | None,
        before: Floats,
    ) -> Floats:
        """Bounds `before` plus an expert's update, times the routing weights if there are any."""
        update = self._update(adapter, site, part, expert, Bounded.given(x))
        if update is None:
            return np.zeros_like(before)
        total = Bounded.given(before) + (update if weights is None else update.scaled(weights))
        return self._with_float16_allowance(site, total.rounded(self.bits, _ADDING_IN_PLACE)).error

    def absorbed(self, adapter: int, site: Site, half: str, x: Floats, before: Floats) -> Floats:
        """Bounds `before` plus the update. The key half takes B first, and then A."""
        error = np.zeros_like(before)
        lora = None if adapter == BASE else low_rank(self.case, adapter, site, site.parts[0])
        if lora is None:
            return error
        for head, (keys, values) in enumerate(lora.b.reshape(x.shape[1], 2, -1, lora.b.shape[1])):
            a, b = (keys.T, lora.a.T) if half == "absorbed_keys" else (lora.a, values)
            added = self._two_products(site, a, b, lora.scale, Bounded.given(x[:, head]))
            error[:, head] = (
                (Bounded.given(before[:, head]) + added).rounded(self.bits, _ADDING_IN_PLACE).error
            )
        return error
