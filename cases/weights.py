"""The base and adapter matrices of a case."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..models.registry import family_of
from ..models.sites import Part, Site
from . import noise
from .noise import Floats
from .sites import adapts
from .types import Adapter, EngineCase, Override, ServingCase, Tier

# SiLU equals ReLU on multiples of 64 * 2, even in float32. The gate is raised to that grid and the up
# half lowered to match, which leaves a whole gated layer exact.
GATE_STRETCH = 256.0
_LARGEST_FLOAT16 = 65504.0


@dataclass(frozen=True)
class LowRank:
    """One part's update. At an expert site, A and B have a leading axis of every expert, or of one if shared."""

    a: Floats
    b: Floats
    scale: float


def of_expert(matrices: Floats, expert: int | None) -> Floats:
    """One expert's matrix, which may be one that all share. Without an expert, whatever was given."""
    picked: Floats = matrices if expert is None else matrices[expert if len(matrices) > 1 else 0]
    return picked


def _overridden(pattern: tuple[Override, ...], part: Part, default: float) -> float:
    return next((entry.value for entry in pattern if entry.target == part.target), default)


def rank_of(adapter: Adapter, part: Part) -> int:
    return int(_overridden(adapter.rank_pattern, part, adapter.rank))


def scale_of(adapter: Adapter, part: Part) -> float:
    rank = rank_of(adapter, part)
    return _overridden(adapter.alpha_pattern, part, adapter.alpha) / (
        math.sqrt(rank) if adapter.rslora else rank
    )


def shares_one_a(adapter: Adapter, site: Site) -> bool:
    """Whether the adapter treats the site's parts as one matrix."""
    if site.experts and adapter.expert_format == "peft":
        return True
    return adapter.fused and site.fusable


def _matrix(case: ServingCase, site: Site, role: str, name: str, shape: tuple[int, ...]) -> Floats:
    label, seed = f"{site.layer}/{name}/{role}", case.base_seed if role == "W" else case.seed
    if case.kind.weights == "distinct":
        return noise.dense(seed, label, shape, "real", case.server.dtype)
    if case.kind.weights == "unit-rows":
        shrink = 1.0 if site.name == "embed_tokens" else 2.0 ** -(shape[-1].bit_length() // 2)
        # Only signs fit every quantized format without loss.
        tier: Tier = "exact" if role == "W" and case.model.packing != "none" else "real"
        return noise.dense(seed, label, shape, tier, case.server.dtype) * shrink
    if site.name == "embed_tokens" and role != "B":
        return noise.dense(seed, label, shape, case.tier, case.server.dtype)
    # Two products in a row leave less room below the dtype's largest exact integer.
    chained = site.experts and case.kind.weights == "chained"
    per_row = {"W": 3, "A": 3, "B": 1} if chained else {"W": 7, "A": 15, "B": 3}
    return noise.sparse(seed, label, shape, per_row[role], case.tier, case.server.dtype)


def _stretch(case: ServingCase, site: Site, part: Part) -> float:
    if isinstance(case, EngineCase) and case.engine.role == "decodes" and site.name == "o_proj":
        # No prefill server sends the prompt's keys and values, so attention must add nothing.
        return 0.0
    exact_silu = (
        case.kind.weights == "chained" and case.tier == "exact" and family_of(case.model).activation == "silu"
    )
    # SGLang gives gate and up the larger of their scales, if each has one alone.
    if not (exact_silu and site.experts) or case.model.packing == "fp8-tensor":
        return 1.0
    return {"gate_proj": GATE_STRETCH, "up_proj": 1 / GATE_STRETCH}.get(part.name, 1.0)


@lru_cache(maxsize=128)
def base_weight(case: ServingCase, site: Site, part: Part) -> Floats:
    """[rows, inputs], behind an expert axis at an expert site. The embedding table is stored transposed."""
    experts = (site.experts,) if site.experts else ()
    return _matrix(case, site, "W", part.target, (*experts, part.rows, site.inputs)) * _stretch(
        case, site, part
    )


def bias(case: ServingCase, site: Site, part: Part) -> Floats | None:
    if not (case.model.attention_bias and site.group == "attention"):
        return None
    return noise.dense(
        case.base_seed, f"{site.layer}/{part.target}/bias", (part.rows,), case.tier, case.server.dtype
    )


@lru_cache(maxsize=256)
def low_rank(case: ServingCase, index: int, site: Site, part: Part) -> LowRank | None:
    adapter = case.adapters[index]
    if not adapts(adapter, site, part):
        return None
    rank = rank_of(adapter, part)
    a_lead: tuple[int, ...] = ()
    b_lead: tuple[int, ...] = ()
    if site.experts:
        outer = 1 if adapter.shared_outer else site.experts
        a_lead, b_lead = (
            ((outer,), (site.experts,)) if site.split == "outputs" else ((site.experts,), (outer,))
        )
    a_name = site.name if shares_one_a(adapter, site) else part.target
    a = _matrix(case, site, "A", f"{index}/{a_name}", (*a_lead, rank, site.inputs))
    b = _matrix(case, site, "B", f"{index}/{part.target}", (*b_lead, part.rows, rank)) * _stretch(
        case, site, part
    )
    scale = scale_of(adapter, part)
    # B makes up for a far-off scale, which would overflow float16 or be lost in bfloat16's rounding.
    b = b if 0.5 <= scale <= 2 else b / 2.0 ** math.frexp(scale / 2)[1]
    if site.experts and adapter.experts:
        present = np.isin(np.arange(site.experts), adapter.experts)[:, None, None]
        a, b = (matrix * present if len(matrix) == site.experts else matrix for matrix in (a, b))
    return LowRank(a, b, scale)


def as_stored(case: ServingCase, index: int, site: Site, part: Part) -> LowRank | None:
    """The same update in a form that the server's dtype holds.

    After a very small scale, B may be too large for float16. A then takes over a power of two from it, which
    leaves their product as it is. Parts that share an A move together.
    """
    update = low_rank(case, index, site, part)
    if update is None or case.server.dtype != "float16":
        return update
    together = site.parts if shares_one_a(case.adapters[index], site) else (part,)
    largest = max(np.abs(other.b).max() for one in together if (other := low_rank(case, index, site, one)))
    if largest <= _LARGEST_FLOAT16:
        return update
    factor = 2.0 ** math.ceil(math.log2(largest / _LARGEST_FLOAT16))
    return LowRank(update.a * factor, update.b / factor, update.scale)
