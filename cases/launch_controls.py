"""The controls of an architecture case, and the edits that make one smaller. Most leave modules out."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from ..models.keys import as_lora, is_base_copy, is_saved_module
from . import launch_facts, launches
from .launch_facts import Module, module_of, modules
from .launches import flag, parsed, with_flags
from .types import ArchitectureCase, SavedAdapter, SavedTensor

Edit = Callable[[ArchitectureCase], ArchitectureCase]
_PLAIN_SETTINGS = ("peft_type", "r", "lora_alpha", "target_modules")
_FUSED_PARTS = {
    "qkv_proj": "[qkv]_proj",
    "gate_up_proj": "(gate|up|x)_proj",
    "in_proj_qkvz": "in_proj_(qkv|[qkvz])",
    "fused_qkv_a_proj_with_mqa": "q_a_proj|kv_a_proj_with_mqa",
}


def _configured(adapter: SavedAdapter, **settings: Any) -> SavedAdapter:
    """None takes a setting away."""
    config = parsed(adapter.config) | settings
    return replace(
        adapter, config=json.dumps({k: v for k, v in config.items() if v is not None or k not in settings})
    )


def _last_names(adapter: SavedAdapter) -> list[str]:
    paths = {lora.module for tensor in adapter.tensors if module_of(tensor) and (lora := as_lora(tensor.key))}
    return sorted({path.removesuffix(".base_layer").rpartition(".")[2] for path in paths} - {"experts"})


def keeping(case: ArchitectureCase, keeps: Callable[[SavedAdapter, SavedTensor], object]) -> ArchitectureCase:
    """The adapters' configs then list what is left. An adapter with no module left goes."""

    def edited(adapter: SavedAdapter) -> SavedAdapter:
        rest = replace(adapter, tensors=tuple(tensor for tensor in adapter.tensors if keeps(adapter, tensor)))
        return adapter if rest == adapter else _configured(rest, target_modules=_last_names(rest))

    adapters = tuple(adapter for adapter in map(edited, case.adapters) if modules(adapter))
    return replace(case, adapters=adapters) if adapters else launches.without_lora(case)


def _leaving_out(chosen: Callable[[ArchitectureCase, SavedAdapter], set[Module]]) -> Edit:
    def edit(case: ArchitectureCase) -> ArchitectureCase:
        gone = {adapter: chosen(case, adapter) for adapter in case.adapters}
        return keeping(case, lambda adapter, tensor: module_of(tensor) not in gone[adapter])

    return edit


def has_modules(case: ArchitectureCase, names: str) -> bool:
    """Whether the server is asked to wrap a module whose last name matches, or an adapter is on one."""
    return any(name == "all" or re.fullmatch(names, name) for name in launch_facts.named(case))


def without_modules(case: ArchitectureCase, names: str) -> ArchitectureCase:
    """Neither adapted nor wrapped."""
    rest = keeping(case, lambda _, tensor: not ((m := module_of(tensor)) and re.fullmatch(names, m.name)))
    rest = replace(rest, adapters=tuple(_configured(a, target_modules=_last_names(a)) for a in rest.adapters))
    if not flag(rest, "lora_target_modules"):
        return rest
    if all(adapter.loaded == "at-start-up" for adapter in rest.adapters):
        return with_flags(rest, lora_target_modules=None)
    return with_flags(
        rest, lora_target_modules=sorted({name for a in rest.adapters for name in _last_names(a)})
    )


def taken_apart(case: ArchitectureCase, index: int) -> ArchitectureCase:
    """One adapter, as an adapter for each layer that SGLang has: the parts of a fused one stay together."""
    adapter, groups = case.adapters[index], dict[object, list[SavedTensor]]()
    for tensor in adapter.tensors:
        if module := module_of(tensor):
            whole = next(
                (name for name, parts in _FUSED_PARTS.items() if re.fullmatch(parts, module.name)), None
            )
            name = "" if module.scope == "experts" else whole or module.name
            groups.setdefault((module.scope, name), []).append(tensor)
    parts = tuple(replace(adapter, tensors=tuple(tensors), name=None) for tensors in groups.values())
    slots = len(parts) + 1 if adapter.pinned else flag(case, "max_device_loras")
    return with_flags(replace(case, adapters=parts), max_device_loras=slots, max_host_loras=None)


def _adapters(edit: Callable[[SavedAdapter], SavedAdapter]) -> Edit:
    return lambda case: replace(case, adapters=tuple(map(edit, case.adapters)))


def _settings(**settings: Any) -> Edit:
    return _adapters(lambda adapter: _configured(adapter, **settings))


def _with_plain_experts(case: ArchitectureCase) -> ArchitectureCase:
    rest = without_modules(case, "(gate|up|gate_up|down)_proj|w[123]|experts")
    return with_flags(rest, lora_backend="triton") if flag(rest, "lora_backend") == "triton_v2" else rest


def _flags(**values: Any) -> Edit:
    return lambda case: with_flags(case, **values)


def _without_experts(fact: str) -> Edit:
    has = launch_facts.OF_ADAPTERS[fact]
    return _leaving_out(lambda c, a: {m for m in modules(a) if m.scope == "experts"} if has(c, a) else set())


def _is_for_a_usual_module(_: SavedAdapter, tensor: SavedTensor) -> bool:
    module = module_of(tensor)
    return module.name not in launch_facts.ROUTERS if module else is_base_copy(tensor.key)


def _at_one_rank(case: ArchitectureCase) -> ArchitectureCase:
    def has_other_rank(adapter: SavedAdapter, tensor: SavedTensor) -> bool:
        lora = as_lora(tensor.key)
        return (
            bool(lora)
            and tensor.shape[-2 if lora and lora.side == "A" else -1] != parsed(adapter.config)["r"]
        )

    odd = _leaving_out(lambda _, a: {m for t in a.tensors if (m := module_of(t)) and has_other_rank(a, t)})
    return _settings(rank_pattern=None)(odd(case))


def _without_repeated_layers(case: ArchitectureCase) -> ArchitectureCase:
    """A twin's adapter repeats one layer, as its last."""

    def repeated(_: ArchitectureCase, adapter: SavedAdapter) -> set[Module]:
        spans = parsed(adapter.config).get("layer_replication")
        return {m for m in modules(adapter) if spans and m.layer is not None and m.layer >= spans[0][1]}

    return _settings(layer_replication=None)(_leaving_out(repeated)(case))


def _without_peft_experts(case: ArchitectureCase) -> ArchitectureCase:
    folded = _leaving_out(
        lambda _, adapter: {module for module in modules(adapter) if module.name == "experts"}
    )
    return _settings(target_parameters=None)(folded(case))


def _without_other_tables(case: ArchitectureCase) -> ArchitectureCase:
    """A table of positions is one too."""
    tables = (t for a in case.adapters for t in a.tensors if launch_facts.is_of_another_table(t))
    return without_modules(case, "|".join(re.escape(m.name) for m in map(module_of, tables) if m))


def _with_a_rank_for_each_kv_head(case: ArchitectureCase) -> ArchitectureCase:
    ranks = launches.text_config(case)["num_key_value_heads"]
    return with_flags(case, tp_size=ranks, ep_size=None, attn_dp_size=None)


CONTROLS: dict[str, Edit] = {
    **{
        fact: _leaving_out(lambda _, a, parts=parts: launch_facts.lacking(a, *parts))  # type: ignore[misc]
        for fact, parts in launch_facts.INCOMPLETE.items()
    },
    **{
        fact: _without_experts(fact)
        for fact in (
            "plain-up-name",
            "separate-gate-up",
            "shared-and-numbered",
            "per-expert-in-a-shared-outer-pool",
        )
    },
    "!declared-shared-outer": _flags(experts_shared_outer_loras=True),
    "activated": _settings(alora_invocation_tokens=None),
    "alpha-pattern": _settings(alpha_pattern=None),
    "automatic-moe-runner": _flags(moe_runner_backend="triton"),
    "backend=csgmv": _flags(lora_backend="triton"),
    "backend=torch_native": _flags(lora_backend="triton"),
    "changed-base-weights": _settings(init_lora_weights=None),
    "embedding-under-another-name": _without_other_tables,
    "dp": _flags(attn_dp_size=None),
    "empty-tensors": lambda case: keeping(case, lambda _, tensor: not launches.is_empty(tensor)),
    "ep": _flags(ep_size=None),
    "fused-shared-expert": _flags(disable_shared_experts_fusion=True),
    "gateless-up": _leaving_out(launch_facts.ups_without_gate),
    "half-of-the-experts-named": lambda case: without_modules(case, "(gate|up|gate_up|down)_proj"),
    "image": lambda case: replace(case, image=False),
    "lora-bias": lambda case: _settings(lora_bias=None)(
        keeping(case, lambda _, t: not launch_facts.is_lora_bias(t))
    ),
    "odd-max-rank": lambda case: with_flags(
        case, max_lora_rank=1 << (launch_facts.max_rank(case) - 1).bit_length()
    ),
    "other-tensors": lambda case: keeping(case, _is_for_a_usual_module),
    "other-files": _adapters(lambda adapter: replace(adapter, other_file=None)),
    "peft-experts": _without_peft_experts,
    "quantized": launches.with_plain_weights,
    "rank-pattern": _at_one_rank,
    "repeated-layers": _without_repeated_layers,
    "replicated-kv": _with_a_rank_for_each_kv_head,
    "copies-end-apart": _flags(enable_lora_overlap_loading=None),
    "drains-by-two-clocks": _flags(lora_drain_wait_threshold=None),
    "rslora": _settings(use_rslora=None),
    "saved-modules": lambda case: _settings(modules_to_save=None)(
        keeping(case, lambda _, tensor: not is_saved_module(tensor.key))
    ),
    "sent-as-tensors": _adapters(lambda a: replace(a, loaded="late") if a.loaded == "as-tensors" else a),
    "strict-loading": _flags(lora_strict_loading=None),
    "ungated-up-proj-listed": _flags(lora_target_modules=["all"]),
    "unknown-modules": lambda case: keeping(case, lambda _, t: not launch_facts.is_for_an_unknown_module(t)),
    "unlisted-vocabulary": _leaving_out(lambda _, adapter: launch_facts.unlisted_vocabulary(adapter)),
    "virtual-experts": _flags(lora_use_virtual_experts=None),
    "weight-update": lambda case: replace(case, updated=False),
    "wrapped-experts": _with_plain_experts,
    "whole-dense-mlps": _flags(moe_dense_tp_size=None),
}


def simpler(case: ArchitectureCase) -> Iterator[tuple[object, ArchitectureCase]]:
    """Each edit, under a name that stays the same as the case shrinks."""
    for index in range(len(case.adapters) if len(case.adapters) > 1 else 0):
        yield ("adapter", index), replace(case, adapters=case.adapters[:index] + case.adapters[index + 1 :])
    yield "image", replace(case, image=False)
    yield "update", replace(case, updated=False)
    yield "ranks", with_flags(case, tp_size=None, ep_size=None, pp_size=None, attn_dp_size=None)
    yield "variables", replace(case, variables=())
    yield "load", _adapters(lambda adapter: replace(adapter, loaded="at-start-up"))(case)
    names = sorted({module.name for adapter in case.adapters for module in modules(adapter)})
    for pattern in (*_FUSED_PARTS.values(), *map(re.escape, names)):
        if (rest := without_modules(case, pattern)).adapters:
            yield pattern, rest
    for name, _ in case.flags:
        if name not in ("dtype", "enable_lora", "lora_backend", "max_device_loras"):
            yield ("flag", name), with_flags(case, **{name: None})
    yield "layers", keeping(case, lambda a, t: not (m := module_of(t)) or m.layer in (None, _first_layer(a)))
    for name in {name for adapter in case.adapters for name in parsed(adapter.config)} - {*_PLAIN_SETTINGS}:
        if not name.endswith(("_pattern", "_replication")):
            yield ("setting", name), _settings(**{name: None})(case)


def _first_layer(adapter: SavedAdapter) -> int | None:
    return min((module.layer for module in modules(adapter) if module.layer is not None), default=None)
