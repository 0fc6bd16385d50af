"""Draws parallel layouts, and models that fit them."""

import math
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from ..cases.types import Layer, Layout, Model
from ..models.family import Family
from ..models.registry import FAMILIES, families_that
from . import space
from .space import Draw, one_in, pick, some

WIDE_TP = (1, 2, 4, 8, 16, 32, 64, 2, 4, 8, 3, 6, 12)
RUNNING_FAMILIES = families_that(lambda family: not family.pool_only)


def whole_models_first(can: Callable[[Family], object]) -> tuple[str, ...]:
    """The running families that can, starting with those whose whole forward pass the suite drives."""
    able = [name for name in RUNNING_FAMILIES if can(FAMILIES[name])]
    return tuple(sorted(able, key=lambda name: not FAMILIES[name].whole_forward))


def one_for_each(names: Iterable[str], trait: Callable[[Family], object]) -> tuple[str, ...]:
    """The first of these families for each value of the trait."""
    firsts: dict[object, str] = {}
    for name in names:
        firsts.setdefault(trait(FAMILIES[name]), name)
    return tuple(firsts.values())


MOE_FAMILIES = whole_models_first(lambda family: family.may_have_experts)


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def sampled(draw: Draw, layout: Layout) -> Layout:
    """Building a rank takes a while, so a wide layout is checked at both ends and somewhere between."""
    if layout.tp <= 3:
        return layout
    return replace(layout, sampled_ranks=(0, pick(draw, range(1, layout.tp - 1)), layout.tp - 1))


def layers(draw: Draw, family: str, moe: bool, most: int = 2) -> tuple[Layer, ...]:
    """Layers that have experts if and only if `moe`, where the family has the choice."""
    deep = most > 1 and one_in(draw, 3)
    described = FAMILIES[family]
    return (*some(draw, described.optional_layers, 0), *pick(draw, described.stacks(moe, deep)))


def _heads(draw: Draw, ranks: int) -> tuple[int, int]:
    """Query and KV heads, with the KV heads below, at and above the ranks."""
    values = space.current()
    kv_heads = pick(draw, (*(ranks * each for each in values.heads_a_rank), *divisors(ranks)[:-1] * 2))
    return math.lcm(kv_heads, ranks) * pick(draw, values.head_groups), kv_heads


def model(
    draw: Draw, family: str, kinds: tuple[Layer, ...], layout: Layout, large: Collection[str] = ()
) -> Model:
    """`large` names the sizes that go beyond a tile. The interpreter's time grows with their product."""
    values, described = space.current(), FAMILIES[family]

    def width(name: str) -> int:
        return pick(draw, values.large_widths if name in large else values.widths)

    heads, kv_heads = _heads(draw, layout.attention_tp)
    hidden, padded = width("hidden"), math.lcm(64, layout.tp) * (5 if "inner" in large else 1)
    drawn = Model(
        family=family,
        layers=kinds,
        hidden=math.lcm(hidden, heads) if described.heads_divide_hidden else hidden,
        heads=heads,
        kv_heads=1 if described.latent_attention else kv_heads,
        head_size=pick(draw, values.large_widths[:7] if "head" in large else values.head_sizes),
        output_gate=described.output_gate and not one_in(draw, 4),
        attention_bias=described.attention_bias and one_in(draw, 2),
        inner=width("inner") * layout.tp,
        vocab=padded - min(pick(draw, (0, 3)), padded // layout.tp - 1),
    )
    if described.latent_attention:
        drawn = replace(
            drawn, q_latent=width("hidden"), kv_latent=width("inner"), rope_size=values.head_sizes[0]
        )
    if any(layer.mixer in ("linear", "mamba") for layer in kinds):
        groups = layout.attention_tp * pick(draw, values.heads_a_rank)
        drawn = replace(
            drawn, state_key_heads=groups, state_heads=groups * pick(draw, values.head_groups[:2])
        )
    if any(layer.ffn == "moe" for layer in kinds):
        each = values.large_experts if "experts" in large else values.experts
        # SGLang wants an expert for every rank.
        experts = layout.ep * max(pick(draw, each) + layout.moe_tp - 1, 2 // layout.ep)
        expert_inner = width("inner") * layout.moe_tp
        top_k = pick(draw, [k for k in values.top_ks if k <= experts] or [1])
        has_shared = described.needs_shared_expert or (described.shared_expert and one_in(draw, 2))
        shared = math.lcm(expert_inner, 8 * layout.tp) if has_shared else 0
        if described.shared_expert_bank:
            expert_inner = width("inner") * layout.tp
            shared = expert_inner * pick(draw, (2, 3, 2, 0))
        drawn = replace(drawn, experts=experts, top_k=top_k, expert_inner=expert_inner, shared_inner=shared)
    return drawn
