"""What LoRA means, in float64: a layer, the MoE sum, absorbed attention, and what each rank holds."""

from collections.abc import Iterator

import numpy as np

from ..cases.activations import BASE, Routing
from ..cases.noise import Floats, Ints
from ..cases.types import ServingCase
from ..cases.weights import base_weight, bias, low_rank, of_expert
from ..models.family import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..models.registry import family_of, site_named
from ..models.sites import Part, Site, padded_vocab


def update(case: ServingCase, adapter: int, site: Site, part: Part, expert: int | None = None) -> Floats:
    """What the adapter adds to a matrix. At an expert site, that is one expert's, or with None a stack of all."""
    lora = None if adapter == BASE else low_rank(case, adapter, site, part)
    if lora is None:
        return np.zeros((part.rows, site.inputs))
    scale, B, A = lora.scale, of_expert(lora.b, expert), of_expert(lora.a, expert)
    return scale * B @ A


def merged(case: ServingCase, adapter: int, site: Site, part: Part, expert: int | None = None) -> Floats:
    """W + scale * B @ A"""
    W = of_expert(base_weight(case, site, part), expert)
    return W + update(case, adapter, site, part, expert)


def linear(case: ServingCase, adapter: int, site: Site, x: Floats, expert: int | None = None) -> list[Floats]:
    """The output of each part."""
    outputs = []
    for part in site.parts:
        y, b = x @ merged(case, adapter, site, part, expert).T, bias(case, site, part)
        outputs.append(y if b is None else y + b)
    return outputs


def silu(x: Floats, alpha: float = 1.0) -> Floats:
    """x * sigmoid(alpha * x), in a form that cannot overflow."""
    sigmoid: Floats = (1 + np.tanh(alpha * x / 2)) / 2
    return x * sigmoid


def activation(kind: str, parts: list[Floats]) -> Floats:
    if kind == "relu2":
        return np.maximum(parts[0], 0) ** 2
    gate, up = parts
    if kind == "silu":
        return silu(gate) * up
    return silu(np.minimum(gate, SWIGLU_LIMIT), SWIGLU_ALPHA) * (np.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


def routes_of(case: ServingCase, routing: Routing, adapters: Ints) -> Iterator[tuple[int, int, Ints, Ints]]:
    """(adapter, expert, tokens, routes) for each pair that occurs. Other ids than the experts' get nothing."""
    pairs = {(int(a), int(e)) for a, row in zip(adapters, routing.experts, strict=True) for e in row}
    for adapter, expert in sorted(pairs):
        if 0 <= expert < case.model.experts:
            tokens, routes = np.nonzero((routing.experts == expert) & (adapters == adapter)[:, None])
            yield adapter, expert, tokens, routes


def mixture(case: ServingCase, adapters: Ints, first: Site, x: Floats, routing: Routing) -> Floats:
    """For each token, the scaled sum over its routes of: weight * down(activation(first(x)))."""
    down = site_named(case.model, first.layer, "experts.down_proj")
    total = np.zeros((len(x), down.rows))
    for adapter, expert, tokens, routes in routes_of(case, routing, adapters):
        inner = activation(family_of(case.model).activation, linear(case, adapter, first, x[tokens], expert))
        (output,) = linear(case, adapter, down, inner, expert)
        total[tokens] += routing.weights[tokens, routes, None] * output
    return case.model.routed_scale * total


def absorbed(matrix: Floats, half: str, x: Floats) -> Floats:
    """kv_b_proj as a decode applies it to x[token, head]. Its rows are each head's keys and then its values."""
    keys, values = matrix.reshape(x.shape[1], 2, -1, matrix.shape[1]).swapaxes(0, 1)
    # The keys take a query into the latent space. The values take attention's result out of it.
    each_head = keys if half == "absorbed_keys" else values.swapaxes(1, 2)
    return (x.swapaxes(0, 1) @ each_head).swapaxes(0, 1)


def _share(total: int, position: int, ranks: int) -> Ints:
    return np.arange(total // ranks) + position * (total // ranks)


def _position(case: ServingCase, site: Site, rank: int) -> tuple[int, int]:
    """The rank's place among those that share the site, and how many they are."""
    if case.server.whole_dense_mlps and site.name in ("gate_up_proj", "down_proj"):
        return 0, 1
    ranks = {"attention": case.layout.attention_tp, "tensor": case.layout.tp, "moe": case.layout.moe_tp}
    return rank % ranks[site.group], ranks[site.group]


def rows(case: ServingCase, site: Site, part: Part, rank: int) -> Ints:
    if site.split != "outputs":
        return np.arange(part.rows)
    position, ranks = _position(case, site, rank)
    if site.name == "lm_head":
        padded = _share(padded_vocab(case.model), position, ranks)
        return padded[padded < part.rows]
    if part.heads and part.heads < ranks:
        # Neighbouring ranks hold copies of one KV head.
        return _share(part.rows, position // (ranks // part.heads), part.heads)
    return _share(part.rows, position, ranks)


def columns(case: ServingCase, site: Site, rank: int) -> Ints:
    return (
        _share(site.inputs, *_position(case, site, rank))
        if site.split == "inputs"
        else np.arange(site.inputs)
    )


def experts(case: ServingCase, site: Site, rank: int) -> Ints:
    if site.is_sink:
        return np.arange(site.experts)
    return _share(case.model.experts, rank // case.layout.moe_tp, case.layout.ep)
