"""What each site gives for a batch: unsharded, with every adapter merged into the weights."""

from dataclasses import dataclass, replace

import numpy as np

from ..strategies.cases import activations
from ..strategies.cases.activations import Routing
from ..strategies.cases.families import FAMILIES
from ..strategies.cases.noise import SIGNIFICAND_BITS, Floats, Ints
from ..strategies.cases.sites import Part, Site, site_named
from ..strategies.cases.types import ServingCase
from ..strategies.cases.weights import base_weight, bias, low_rank
from .arithmetic import Bounded, activate

# No kernel cuts a sum into pieces shorter than this.
_SHORTEST_PIECE = 32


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


def _of_expert(matrix: Floats, expert: int | None) -> Floats:
    picked: Floats = matrix if expert is None else matrix[expert if len(matrix) > 1 else 0]
    return picked


class Reference:
    def __init__(self, case: ServingCase) -> None:
        self.case = case
        self.precision = SIGNIFICAND_BITS[case.server.dtype]

    def _stored(self, site: Site, result: Bounded) -> Bounded:
        """SGLang's base MoE kernel and the virtual-experts one round a float32 model's results to float16."""
        if not site.experts or self.case.server.dtype != "float32":
            return result
        whole = result.settled() if self._ranks(site) == 1 else result
        return replace(result, error=whole.rounded(SIGNIFICAND_BITS["float16"], 2).error)

    def _ranks(self, site: Site) -> int:
        return self.case.layout.tp if site.split == "inputs" else 1

    def _update(self, site: Site, part: Part, adapter: int, expert: int | None, x: Bounded) -> Bounded | None:
        update = None if adapter == activations.BASE else low_rank(self.case, adapter, site, part)
        if update is None:
            return None
        return self._product(
            site, _of_expert(update.a, expert), _of_expert(update.b, expert), update.scale, x
        )

    def _product(self, site: Site, a: Floats, b: Floats, scale: float, x: Bounded) -> Bounded:
        bits, terms = self.precision, int(np.count_nonzero(a, axis=1).max())
        pieces = min(terms, max(self._ranks(site), -(-a.shape[1] // _SHORTEST_PIECE)))
        # Each piece is rounded as it is added, and the operands may be on their way in.
        narrow = x.through(a).rounded(bits, pieces + 2, terms)
        # Rounded as an operand, before and after scaling, with the routing weight, and in pieces by rank.
        wide = narrow.through(b * scale).rounded(bits, 4 + len(a) // _SHORTEST_PIECE, len(a))
        return self._stored(site, replace(wide, value=x.value @ (scale * b @ a).T))

    def _part(self, site: Site, part: Part, adapter: int, expert: int | None, x: Bounded) -> Bounded:
        weight = _of_expert(base_weight(self.case, site, part), expert)
        bits = self.precision
        total = self._stored(
            site, x.through(weight).rounded(bits, 3, int(np.count_nonzero(weight, axis=1).max()))
        )
        if (offset := bias(self.case, site, part)) is not None:
            total = (total + Bounded.given(offset)).rounded(bits, 1)
        if update := self._update(site, part, adapter, expert, x):
            total += update
        return self._stored(site, total.rounded(bits, self._ranks(site) + 1))

    def linear(self, site: Site, inputs: Floats, adapters: Ints) -> tuple[Floats, Floats]:
        value, bound = np.zeros((2, len(inputs), site.rows))
        for adapter in np.unique(adapters):
            rows = adapters == adapter
            parts = [
                self._part(site, part, int(adapter), None, Bounded.given(inputs[rows])) for part in site.parts
            ]
            value[rows], bound[rows] = (
                np.hstack([p.value for p in parts]),
                np.hstack([p.error for p in parts]),
            )
        return value, bound

    def dense(self, step: int, site: Site) -> Result:
        if site.name == "embed_tokens":
            inputs = (activations.token_ids(self.case, step)[:, None] == np.arange(site.inputs)).astype(
                np.float64
            )
        else:
            inputs = activations.site_input(self.case, step, site)
        adapters = activations.row_adapters(activations.batch_at(self.case, step), site)
        base = self.linear(site, inputs, np.full_like(adapters, activations.BASE))
        return Result(*self.linear(site, inputs, adapters), *base)

    def absorbed(self, step: int, site: Site, half: str) -> Result:
        """kv_b_proj's rows are each head's keys and then its values."""
        model, given = self.case.model, activations.absorbed(self.case, step, site)[half]
        value, bound = given.before.copy(), np.zeros_like(given.before)
        adapters = activations.row_adapters(activations.batch_at(self.case, step))
        for adapter in set(adapters.tolist()) - {activations.BASE}:
            update, rows = low_rank(self.case, adapter, site, site.parts[0]), adapters == adapter
            for head in range(model.heads) if update else ():
                assert update
                keys, values = update.b.reshape(model.heads, 2, model.head_size, -1)[head]
                a, b = (keys.T, update.a.T) if half == "absorbed_keys" else (update.a, values)
                added = self._product(site, a, b, update.scale, Bounded.given(given.inputs[rows, head]))
                total = (Bounded.given(given.before[rows, head]) + added).rounded(self.precision, 2)
                value[rows, head], bound[rows, head] = total.value, total.error
        return Result(value, bound, given.before, np.zeros_like(bound))

    def _groups(self, experts: Ints, adapters: Ints) -> list[tuple[int, int, Ints, Ints]]:
        """(adapter, expert, tokens, routes) for each pair that occurs. Other ids than the experts' get no update."""
        pairs = {(int(a), int(e)) for a, row in zip(adapters, experts, strict=True) for e in row}
        return [
            (adapter, expert, *np.nonzero((experts == expert) & (adapters == adapter)[:, None]))  # type: ignore[misc]
            for adapter, expert in sorted(pairs)
            if 0 <= expert < self.case.model.experts
        ]

    def mixture(self, first: Site, inputs: Floats, adapters: Ints, routing: Routing) -> tuple[Floats, Floats]:
        case, bits = self.case, self.precision
        down = site_named(case.model, first.layer, "experts.down_proj")
        value, error, magnitude = np.zeros((3, len(inputs), down.rows))
        grain = np.inf
        for adapter, expert, tokens, routes in self._groups(routing.experts, adapters):
            x = Bounded.given(inputs[tokens])
            halves = [self._part(first, part, adapter, expert, x).settled() for part in first.parts]
            inner = activate(FAMILIES[case.model.family].activation, halves, bits)
            output = self._part(down, down.parts[0], adapter, expert, inner)
            # The router's float32 softmax takes a few operations for each expert.
            output = output.scaled(routing.weights[tokens, routes, None]).rounded(
                bits, 2, case.model.experts + 16
            )
            value[tokens] += output.value
            error[tokens] += output.error
            magnitude[tokens] += output.magnitude
            grain = min(grain, output.grain)
        # Base and adapter terms may each be added on their own, route by route and then rank by rank.
        total = Bounded(value, error, magnitude, grain).rounded(bits, 2 * case.model.top_k + case.layout.tp)
        return total.value, total.error

    def experts(self, step: int, first: Site) -> Result:
        """The whole MoE layer, given the site of its first matrices."""
        adapters = activations.row_adapters(activations.batch_at(self.case, step))
        inputs, routing = (
            activations.site_input(self.case, step, first),
            activations.routing(self.case, step, first.layer),
        )
        base = self.mixture(first, inputs, np.full_like(adapters, activations.BASE), routing)
        return Result(*self.mixture(first, inputs, adapters, routing), *base)

    def hook(self, step: int, site: Site) -> Result:
        """What a MoE hook leaves in the base layer's output: [tokens, routes, rows]."""
        case = self.case
        routing, before = (
            activations.routing(case, step, site.layer),
            activations.hook_output(case, step, site),
        )
        inputs = activations.site_input(case, step, site).reshape(len(before), -1, site.inputs)
        value, bound = before.copy(), np.zeros_like(before)
        adapters = activations.row_adapters(activations.batch_at(case, step))
        for adapter, expert, tokens, routes in self._groups(routing.experts, adapters):
            x = Bounded.given(inputs[tokens, routes if site.split == "inputs" else 0])
            for position, part in enumerate(site.parts):
                if update := self._update(site, part, adapter, expert, x):
                    if site.split == "inputs":
                        update = update.scaled(routing.weights[tokens, routes, None])
                    columns = slice(position * part.rows, (position + 1) * part.rows)
                    if FAMILIES[case.model.family].interleaved:
                        columns = slice(position, None, len(site.parts))
                    total = Bounded.given(before[tokens, routes, columns]) + update
                    total = self._stored(site, total.rounded(self.precision, 2))
                    value[tokens, routes, columns], bound[tokens, routes, columns] = total.value, total.error
        return Result(value, bound, before, np.zeros_like(before))
