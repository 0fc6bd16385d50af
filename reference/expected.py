"""The tensors and shapes that a serving case should show, spot by spot."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..cases import activations
from ..cases.noise import SIGNIFICAND_BITS, Floats, Ints
from ..cases.observations import Spot
from ..cases.sites import observed_sites, targeted_sites
from ..cases.types import Adapter, Batch, ServingCase
from ..cases.weights import as_stored, scale_of
from ..models.registry import family_of
from ..models.sites import Site
from . import formulas
from .results import Reference, Result


@dataclass(frozen=True)
class Expected(Result):
    # The adapter behind each entry of the first axis, and the part behind each of the last.
    adapters: Ints
    parts: list[str]
    # For a MoE site, each token's experts.
    routes: Ints | None = None
    # The layer has further columns, which no adapter reaches.
    open_ended: bool = False


def stacked_rows(case: ServingCase, site: Site, rank: int) -> tuple[Ints, list[str]]:
    """The rank's rows of the site's parts laid end to end, and the part that each belongs to."""
    starts = np.cumsum([0, *(part.rows for part in site.parts[:-1])])
    held = [
        formulas.rows(case, site, part, rank) + start for part, start in zip(site.parts, starts, strict=True)
    ]
    if site.experts and family_of(case.model).interleaved:
        return np.stack(held, axis=1).ravel(), [part.name for part in site.parts] * len(held[0])
    return np.concatenate(held), [part.name for part, own in zip(site.parts, held, strict=True) for _ in own]


def _is_shared(case: ServingCase, site: Site, side: str) -> bool:
    return case.pool_is_shared_outer and (side == "A") == (site.split == "outputs")


def buffer_shapes(case: ServingCase) -> Iterator[tuple[Spot, tuple[int, ...]]]:
    """The shapes that `ManagerDriver.buffer_shapes` must give."""
    slots, max_rank = case.server.slots, case.max_rank
    for rank in case.layout.ranks:
        for site in targeted_sites(case):
            height = sum(len(formulas.rows(case, site, part, rank)) for part in site.parts)
            matrices = {
                "A": (len(site.parts) * max_rank, len(formulas.columns(case, site, rank))),
                "B": (height, max_rank),
            }
            for side, matrix in matrices.items():
                count = 1 if _is_shared(case, site, side) else len(formulas.experts(case, site, rank))
                yield (
                    Spot(rank, 0, site.layer, site.name, side),
                    (slots, *((count,) if site.experts else ()), *matrix),
                )


def _whole_slot(case: ServingCase, index: int, site: Site) -> tuple[Floats, Floats]:
    """A and B, as `Driver.slot_weights` gives them for an unsharded layer. Absent parts are zero."""
    rank = case.adapters[index].rank
    lead = (site.experts,) if site.experts else ()
    a_parts, b_parts = [], []
    for part in site.parts:
        a, b = np.zeros((*lead, rank, site.inputs)), np.zeros((*lead, part.rows, rank))
        if update := as_stored(case, index, site, part):
            a, b = a + update.a, b + update.b * (update.scale if site.experts else 1)
        a_parts.append(a)
        b_parts.append(b)
    return np.concatenate(a_parts, axis=-2), np.concatenate(b_parts, axis=-2)


def _scaling_error(case: ServingCase, adapter: Adapter, site: Site, side: str) -> float:
    """Relative. Unless it is a power of two, a scale may be rounded, and so is its product with an expert's B."""
    is_power_of_two = all(math.frexp(scale_of(adapter, part))[0] == 0.5 for part in site.parts)
    if side == "A" or not site.experts or is_power_of_two:
        return 0.0
    return 2 * 2.0 ** -SIGNIFICAND_BITS[case.server.dtype]


def slot_contents(case: ServingCase) -> Iterator[tuple[Spot, Expected]]:
    """Each matrix is given transposed, so that its last axis runs over the parts, like an output's."""
    for index, adapter in enumerate(case.adapters):
        for site in targeted_sites(case):
            a, b = _whole_slot(case, index, site)
            a_names = [part.name for part in site.parts for _ in range(adapter.rank)]
            for rank in case.layout.ranks:
                rows, b_names = stacked_rows(case, site, rank)
                sides = (
                    ("A", a[..., formulas.columns(case, site, rank)], a_names),
                    ("B", b[..., rows, :], b_names),
                )
                for side, matrix, names in sides:
                    if site.experts:
                        matrix = matrix[
                            [0] if _is_shared(case, site, side) else formulas.experts(case, site, rank)
                        ]
                    value = matrix.swapaxes(-1, -2)
                    zeros, owner = np.zeros_like(value), np.full(len(value), index)
                    bound = np.abs(value) * _scaling_error(case, adapter, site, side)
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
        columns, names = stacked_rows(case, site, rank)
        if seen.any():
            value, bound, base, base_bound = (array[seen][:, columns] for array in whole.arrays)
            expected = Expected(value, bound, base, base_bound, adapters[seen], names, None, site.open_ended)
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


def layer_outputs(case: ServingCase) -> Iterator[tuple[Spot, Expected]]:
    reference = Reference(case)
    for step, batch in enumerate(case.steps):
        if not isinstance(batch, Batch):
            continue
        for site in observed_sites(case):
            yield from _layer_outputs(reference, step, batch, site)
            if site.name == "kv_b_proj" and case.absorbs(batch):
                yield from _absorbed_outputs(reference, step, batch, site)


def hook_outputs(case: ServingCase) -> Iterator[tuple[Spot, Expected]]:
    reference, hooked = Reference(case), [site for site in targeted_sites(case) if site.experts]
    for step, batch in enumerate(case.steps):
        if not isinstance(batch, Batch):
            continue
        for site in hooked:
            result, (_, names) = reference.hook(step, site), stacked_rows(case, site, 0)
            routes = activations.routing(case, step, site.layer).experts
            expected = Expected(*result.arrays, activations.row_adapters(batch), names, routes)
            yield Spot(0, step, site.layer, site.name), expected


def outputs(case: ServingCase) -> Iterator[tuple[Spot, Expected]]:
    """The expected outputs of a `layers` or a `moe-kernels` case."""
    return hook_outputs(case) if case.kind.calls_hooks else layer_outputs(case)
