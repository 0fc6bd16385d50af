"""Which rows, columns and experts of a site each rank holds."""

import numpy as np

from ..strategies.cases.families import FAMILIES
from ..strategies.cases.noise import Ints
from ..strategies.cases.sites import Part, Site
from ..strategies.cases.types import ServingCase
from ..strategies.cases.validity import padded_vocab


def _seat(case: ServingCase, site: Site, rank: int) -> tuple[int, int]:
    if case.server.whole_dense_mlps and site.name in ("gate_up_proj", "down_proj"):
        return 0, 1
    size = {"attention": case.layout.attention_tp, "tensor": case.layout.tp, "moe": case.layout.moe_tp}[
        site.group
    ]
    return rank % size, size


def _share(total: int, position: int, size: int) -> Ints:
    return np.arange(total // size) + position * (total // size)


def rows(case: ServingCase, site: Site, part: Part, rank: int) -> Ints:
    if site.split != "outputs":
        return np.arange(part.rows)
    position, size = _seat(case, site, rank)
    if site.name == "lm_head":
        padded = _share(padded_vocab(case.model), position, size)
        return padded[padded < part.rows]
    if part.heads and part.heads < size:
        return _share(part.rows, position // (size // part.heads), part.heads)
    return _share(part.rows, position, size)


def stacked_rows(case: ServingCase, site: Site, rank: int) -> tuple[Ints, list[str]]:
    """The rank's rows of the site's parts laid end to end, and the part that each belongs to."""
    starts = np.cumsum([0, *(part.rows for part in site.parts)])
    held = [rows(case, site, part, rank) + start for part, start in zip(site.parts, starts, strict=False)]
    names = [part.name for part, own in zip(site.parts, held, strict=True) for _ in own]
    if site.experts and FAMILIES[case.model.family].interleaved:
        return np.stack(held, axis=1).ravel(), [part.name for part in site.parts] * len(held[0])
    return np.concatenate(held), names


def columns(case: ServingCase, site: Site, rank: int) -> Ints:
    return _share(site.inputs, *_seat(case, site, rank)) if site.split == "inputs" else np.arange(site.inputs)


def experts(case: ServingCase, site: Site, rank: int) -> Ints:
    if site.is_sink:
        return np.arange(site.experts)
    return _share(case.model.experts, rank // case.layout.moe_tp, case.layout.ep)
