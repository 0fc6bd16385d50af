"""Draws adapters for a model: ordinary ones, and every odd form that trainers save."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ..cases.adapter_files import key_of
from ..cases.types import Adapter, Model, Override
from ..models.registry import FAMILIES, sites
from ..models.sites import Site
from .space import Draw, one_in, pick, some

Scope = Callable[[Site], bool]


def target_groups(model: Model, scope: Scope) -> list[tuple[str, ...]]:
    """The targets of each site in the scope. The experts' two sites count as one."""
    groups: dict[str, dict[str, None]] = {}
    for site in filter(scope, sites(model)):
        groups.setdefault("experts" if site.experts else site.name, {}).update(
            {p.target: None for p in site.parts}
        )
    return [tuple(group) for group in groups.values()]


def on_experts(adapter: Adapter) -> bool:
    return any(target.startswith("experts.") for target in adapter.targets)


def ordinary(
    draw: Draw, model: Model, groups: Sequence[tuple[str, ...]], max_rank: int, outer: bool, exact: bool
) -> Adapter:
    """Adapts whole sites, in every layer."""
    rank = pick(draw, (max_rank, max_rank, 1, (max_rank + 1) // 2, max(1, max_rank - 1)))
    scale = pick(draw, (1.0, 2.0, 0.5) if exact else (1.0, 2.0, 0.75, 1.375))
    chosen = some(draw, groups) if len(groups) > 1 and one_in(draw, 3) else groups
    adapter = Adapter(rank, rank * scale, tuple(target for group in chosen for target in group))
    if not on_experts(adapter):
        return replace(adapter, fused=one_in(draw, 6))
    # Interleaved gate and up rows are one parameter, which most trainers adapt with one A.
    fused = FAMILIES[model.family].interleaved and not one_in(draw, 6)
    packed = outer or one_in(draw, 3)
    return replace(adapter, fused=fused, shared_outer=outer, expert_format="packed" if packed else "numbered")


def _whole_targets(model: Model) -> set[str]:
    return {part.target for site in sites(model) if site.comes_whole for part in site.parts}


def _fewer_targets(draw: Draw, model: Model, adapter: Adapter, _: int) -> Adapter:
    whole = [target for target in adapter.targets if target in _whole_targets(model)]
    rest = [target for target in adapter.targets if target not in whole]
    fewer = replace(adapter, fused=False, targets=(*whole, *some(draw, rest, int(not whole))))
    return fewer if on_experts(fewer) else replace(fewer, shared_outer=False, expert_format="numbered")


def _fewer_layers(draw: Draw, model: Model, adapter: Adapter, _: int) -> Adapter:
    needed = {
        pick(draw, [site.layer for site in sites(model) if any(part.target == target for part in site.parts)])
        for target in adapter.targets
    }
    return replace(adapter, layers=tuple(sorted(layer for layer in needed if layer is not None)))


def _fewer_experts(draw: Draw, model: Model, adapter: Adapter, _: int) -> Adapter:
    if not on_experts(adapter):
        return adapter
    return replace(adapter, expert_format="numbered", experts=some(draw, range(min(model.experts, 8))))


def _other_order(draw: Draw, model: Model, adapter: Adapter, _: int) -> Adapter:
    layout = pick(draw, ("numbered", "packed")) if on_experts(adapter) else "numbered"
    return replace(adapter, source="bin", key_order=pick(draw, range(8)), expert_format=layout)


def _pattern(draw: Draw, model: Model, adapter: Adapter, max_rank: int) -> Adapter:
    if any(target in _whole_targets(model) for target in adapter.targets):
        return adapter
    adapter, name = replace(adapter, fused=False), pick(draw, adapter.targets)
    if one_in(draw, 2):
        return replace(adapter, rank_pattern=(Override(name, pick(draw, (1, max_rank))),))
    return replace(adapter, alpha_pattern=(Override(name, adapter.rank * 4),))


def _as_peft_saves_it(draw: Draw, model: Model, adapter: Adapter, _: int) -> Adapter:
    if not on_experts(adapter) or adapter.shared_outer:
        return adapter
    if FAMILIES[model.family].gated:
        return replace(adapter, expert_format="peft")
    return replace(adapter, plain_up_name=True)


def _fused(draw: Draw, model: Model, adapter: Adapter, _: int) -> Adapter:
    return replace(adapter, fused=True)


def with_other_names(model: Model, adapter: Adapter) -> Adapter:
    """Some trainers call the experts' matrices w1, w3 and w2, and the LM head unembed_tokens."""
    aliases = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "lm_head": "unembed_tokens"}
    keys = [
        (key_of(site, name, side, expert), name)
        for site in sites(model)
        for name in aliases
        for side in "AB"
        for expert in (None, "{}")
        if (site.experts and (name == "down_proj") == (site.split == "inputs") and name != "lm_head")
        or (site.name == name == "lm_head")
    ]
    return replace(adapter, renames=tuple((key, key.replace(name, aliases[name])) for key, name in keys))


def with_swapped_suffixes(model: Model, adapter: Adapter) -> Adapter:
    """Trainers differ on which of the embedding table and the LM head is saved as a linear layer."""
    renames = []
    for site in (site for site in sites(model) if site.layer is None):
        for side in "AB":
            key = key_of(site, site.parts[0].name, side)
            other = f"lora_{side}.weight" if site.name == "embed_tokens" else f"lora_embedding_{side}"
            renames.append((key, key[: key.rindex("lora_")] + other))
    return replace(adapter, renames=tuple(renames))


_ODDITIES: tuple[Callable[[Draw, Model, Adapter, int], Adapter], ...] = (
    _other_order,
    _other_order,
    _fewer_targets,
    _fewer_targets,
    _fewer_targets,
    _fewer_layers,
    _fewer_experts,
    _pattern,
    _as_peft_saves_it,
    lambda draw, model, adapter, _: with_other_names(model, adapter),
    lambda draw, model, adapter, _: replace(adapter, rslora=True),
    _fused,
    lambda draw, model, adapter, _: replace(adapter, stored_as_float32=True),
    lambda draw, model, adapter, _: replace(
        adapter, target_spelling=pick(draw, ("paths", "all-linear", "regex"))
    ),
)


def odd(draw: Draw, model: Model, adapter: Adapter, max_rank: int) -> Adapter:
    """One oddity at a time, so that a known fault of one form cannot hide a new fault of another."""
    return pick(draw, _ODDITIES)(draw, model, adapter, max_rank)


def partial(draw: Draw, model: Model, adapter: Adapter, max_rank: int) -> Adapter:
    """Leaves something out, or fuses it: the forms that leave parts of a slot to be cleared."""
    return pick(draw, (_fewer_targets, _fewer_layers, _fewer_experts, _fused))(draw, model, adapter, max_rank)
