"""The tensors and shapes that a serving case should show, spot by spot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..strategies.cases import activations
from ..strategies.cases.noise import SIGNIFICAND_BITS, Floats, Ints
from ..strategies.cases.observations import Spot
from ..strategies.cases.sites import Site, observed_sites, targeted_sites
from ..strategies.cases.types import Batch, ServingCase
from ..strategies.cases.weights import as_stored, scale_of
from . import shards
from .layers import Reference, Result


@dataclass(frozen=True)
class Expected(Result):
    # The adapter behind each entry of the first axis, and the part behind each of the last.
    adapters: Ints
    parts: list[str]
    # For a MoE site, each token's experts.
    routes: Ints | None = None
    # The layer has further columns, which no adapter reaches.
    open_ended: bool = False


def _is_shared(case: ServingCase, site: Site, side: str) -> bool:
    return case.pool_is_shared_outer and (side == "A") == (site.split == "outputs")


def buffer_shapes(case: ServingCase) -> Iterator[tuple[Spot, tuple[int, ...]]]:
    slots, max_rank = case.server.slots, case.max_rank
    for rank in case.layout.ranks:
        for site in targeted_sites(case):
            height = sum(len(shards.rows(case, site, part, rank)) for part in site.parts)
            matrices = {
                "A": (len(site.parts) * max_rank, len(shards.columns(case, site, rank))),
                "B": (height, max_rank),
            }
            for side, matrix in matrices.items():
                count = 1 if _is_shared(case, site, side) else len(shards.experts(case, site, rank))
                yield (
                    Spot(rank, 0, site.layer, site.name, side),
                    (slots, *((count,) if site.experts else ()), *matrix),
                )


def _whole_slot(case: ServingCase, index: int, site: Site) -> tuple[Floats, Floats]:
    """A and B, with the parts stacked. Absent parts are zero."""
    rank = case.adapters[index].rank
    lead = (site.experts,) if site.experts else ()
    a_parts, b_parts = [], []
    for part in site.parts:
        a, b = np.zeros((*lead, rank, site.inputs)), np.zeros((*lead, part.rows, rank))
        if update := as_stored(case, index, site, part):
            # The MoE kernels take no scale, so the pool folds it into B.
            a, b = a + update.a, b + update.b * (update.scale if site.experts else 1)
        a_parts.append(a)
        b_parts.append(b)
    return np.concatenate(a_parts, axis=-2), np.concatenate(b_parts, axis=-2)


def slot_contents(case: ServingCase) -> Iterator[tuple[Spot, Expected]]:
    """Each matrix is given transposed, so that its last axis runs over the parts, like an output's."""
    for index, adapter in enumerate(case.adapters):
        for site in targeted_sites(case):
            a, b = _whole_slot(case, index, site)
            a_names = [part.name for part in site.parts for _ in range(adapter.rank)]
            for rank in case.layout.ranks:
                rows, b_names = shards.stacked_rows(case, site, rank)
                sides = (
                    ("A", a[..., shards.columns(case, site, rank)], a_names),
                    ("B", b[..., rows, :], b_names),
                )
                for side, matrix, names in sides:
                    if site.experts:
                        matrix = matrix[
                            [0] if _is_shared(case, site, side) else shards.experts(case, site, rank)
                        ]
                    value = matrix.swapaxes(-1, -2)
                    zeros, owner = np.zeros_like(value), np.full(len(value), index)
                    # Unless it is a power of two, the scale may be rounded, and so is its product with B.
                    rounds = (
                        side == "B"
                        and site.experts
                        and any(math.frexp(scale_of(adapter, part))[0] != 0.5 for part in site.parts)
                    )
                    bound = (
                        np.abs(value) * 2.0 ** (1 - SIGNIFICAND_BITS[case.server.dtype]) if rounds else zeros
                    )
                    yield (
                        Spot(rank, 0, site.layer, site.name, side, index),
                        Expected(value, bound, zeros, zeros, owner, names),
                    )


def _layer_outputs(
    reference: Reference, step: int, batch: Batch, site: Site
) -> Iterator[tuple[Spot, Expected]]:
    case = reference.case
    adapters = activations.row_adapters(batch, site)
    if site.experts:
        whole, routes = reference.experts(step, site), activations.routing(case, step, site.layer).experts
        expected = Expected(*whole.arrays, adapters, ["output"] * case.model.hidden, routes)
        yield from ((Spot(rank, step, site.layer, "experts"), expected) for rank in case.layout.ranks)
        return
    whole = reference.dense(step, site)
    dp_ranks = np.array([request.dp_rank for request in activations.row_requests(batch, site)])
    for rank in case.layout.ranks:
        seen = (dp_ranks == rank // case.layout.attention_tp) | (site.group != "attention")
        columns, names = shards.stacked_rows(case, site, rank)
        if seen.any():
            value, bound, base, base_bound = (array[seen][:, columns] for array in whole.arrays)
            expected = Expected(
                value,
                bound,
                base,
                base_bound,
                adapters[seen],
                names,
                None,
                site.name in ("lm_head", "in_proj"),
            )
            yield Spot(rank, step, site.layer, site.name), expected


def _absorbed_outputs(
    reference: Reference, step: int, batch: Batch, site: Site
) -> Iterator[tuple[Spot, Expected]]:
    tp, adapters = reference.case.layout.tp, activations.row_adapters(batch)
    for half in ("absorbed_keys", "absorbed_values"):
        whole = reference.absorbed(step, site, half)
        for rank in range(tp):
            value, bound, base, base_bound = (
                np.split(a, tp, axis=1)[rank].reshape(len(a), -1) for a in whole.arrays
            )
            yield (
                Spot(rank, step, site.layer, half),
                Expected(value, bound, base, base_bound, adapters, ["kv_b_proj"] * value.shape[1]),
            )


def outputs(case: ServingCase) -> Iterator[tuple[Spot, Expected]]:
    reference = Reference(case)
    for step, batch in enumerate(case.steps):
        if not isinstance(batch, Batch):
            continue
        if case.check == "layers":
            for site in observed_sites(case):
                yield from _layer_outputs(reference, step, batch, site)
                if site.name == "kv_b_proj" and case.absorbs(batch):
                    yield from _absorbed_outputs(reference, step, batch, site)
            continue
        for site in targeted_sites(case):
            if site.experts:
                result, (_, names) = reference.hook(step, site), shards.stacked_rows(case, site, 0)
                adapters, routes = (
                    activations.row_adapters(batch),
                    activations.routing(case, step, site.layer).experts,
                )
                expected = Expected(*result.arrays, adapters, names, routes)
                yield Spot(0, step, site.layer, site.name), expected
