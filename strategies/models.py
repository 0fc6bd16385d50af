"""Draws parallel layouts, and models that fit them."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from . import space
from .cases.families import DENSE, FAMILIES, MOE
from .cases.types import Layer, Layout, Model
from .space import Draw, one_in, pick, some

WIDE_TP = (1, 2, 4, 8, 16, 32, 64, 2, 4, 8, 3, 6, 12)
RUNNING_FAMILIES = tuple(name for name, family in FAMILIES.items() if not family.pool_only)
MOE_FAMILIES = ("qwen3_moe", "deepseek_v3", "qwen3_5", "nemotron_h", "gpt_oss")


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def sampled(draw: Draw, layout: Layout) -> Layout:
    """Building a rank takes a while, so a wide layout is checked at both ends and somewhere between."""
    if layout.tp <= 3:
        return layout
    return replace(layout, sampled_ranks=(0, pick(draw, range(1, layout.tp - 1)), layout.tp - 1))


def layers(draw: Draw, family: str, moe: bool, most: int = 2) -> tuple[Layer, ...]:
    """With experts if and only if `moe`, where the family has the choice."""
    deep = most > 1 and one_in(draw, 3)
    if family == "qwen3_5":
        ffn = MOE.ffn if moe else DENSE.ffn
        linear, full = Layer("linear", ffn), Layer("attention", ffn)
        return (linear, full) if deep else (linear,) if one_in(draw, 2) else (full,)
    if family == "deepseek_v3":
        return (DENSE,) * deep + (MOE if moe else DENSE,)
    if family == "inkling":
        return (FAMILIES[family].layer_kinds[moe],) * (1 + deep)
    if family == "nemotron_h":
        attention, experts, *others = FAMILIES[family].layer_kinds
        return (*some(draw, others, 0), attention, *[experts] * moe)
    return FAMILIES[family].layer_kinds[:1] * (1 + deep)


def _heads(draw: Draw, ranks: int) -> tuple[int, int]:
    """Query and KV heads, with the KV heads below, at and above the ranks."""
    values = space.current()
    kv_heads = pick(draw, (*(ranks * each for each in values.heads_a_rank), *divisors(ranks)[:-1] * 2))
    return math.lcm(kv_heads, ranks) * pick(draw, values.head_groups), kv_heads


def model(
    draw: Draw, family: str, kinds: tuple[Layer, ...], layout: Layout, large: Collection[str] = ()
) -> Model:
    """`large` names the sizes that go beyond a tile. The interpreter's time grows with their product."""
    values = space.current()

    def width(name: str) -> int:
        return pick(draw, values.large_widths if name in large else values.widths)

    heads, kv_heads = _heads(draw, layout.attention_tp)
    hidden, padded = width("hidden"), math.lcm(64, layout.tp) * (5 if "inner" in large else 1)
    drawn = Model(
        family=family,
        layers=kinds,
        hidden=math.lcm(hidden, heads) if family == "llama" else hidden,
        heads=heads,
        kv_heads=1 if FAMILIES[family].latent_attention else kv_heads,
        head_size=pick(draw, values.large_widths[:7] if "head" in large else values.head_sizes),
        output_gate=family == "qwen3_5" and not one_in(draw, 4),
        attention_bias=family == "llama" and one_in(draw, 2),
        inner=width("inner") * layout.tp,
        vocab=padded - min(pick(draw, (0, 3)), padded // layout.tp - 1),
    )
    if FAMILIES[family].latent_attention:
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
        has_shared = family == "deepseek_v3" or (FAMILIES[family].shared_expert and one_in(draw, 2))
        shared = math.lcm(expert_inner, 8 * layout.tp) if has_shared else 0
        if family == "inkling":
            expert_inner = width("inner") * layout.tp
            shared = expert_inner * pick(draw, (2, 3, 2, 0))
        drawn = replace(drawn, experts=experts, top_k=top_k, expert_inner=expert_inner, shared_inner=shared)
    return drawn
