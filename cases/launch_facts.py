"""The facts about an architecture case. Those that a serving case has too mean the same here."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from ..models.keys import as_lora, expert_of, for_any_expert, is_base_copy, is_saved_module, layer_of
from ..models.registry import FAMILIES
from . import launches
from .launches import flag, parsed
from .types import ArchitectureCase, SavedAdapter, SavedTensor

# Any name after one of these is a fact.
ARCHITECTURE, QUANTIZATION = "architecture=", "quantization="
_USUAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "unembed_tokens": "lm_head"}
ROUTERS = ("gate", "router")
_FIRST_HALF = {"gate_proj", "up_proj", "gate_up_proj"}


class Module(NamedTuple):
    """What a LoRA tensor is for."""

    layer: int | None
    # "experts", "shared" or "".
    scope: str
    name: str


def _usual_name(path: str) -> str:
    name = path.rpartition(".")[2]
    return _USUAL_NAMES.get(name, name)


def module_of(tensor: SavedTensor) -> Module | None:
    if tensor.fill == "constant" or launches.is_empty(tensor) or not (lora := as_lora(tensor.key)):
        return None
    path, layer = lora.module.removesuffix(".base_layer"), layer_of(lora.module)
    scope = "shared" if "shared_" in path else "experts" if "experts" in path else ""
    return Module(layer and layer.number, scope, _usual_name(path))


@functools.lru_cache(maxsize=64)
def modules(adapter: SavedAdapter) -> frozenset[Module]:
    return frozenset(filter(None, map(module_of, adapter.tensors)))


def lacking(adapter: SavedAdapter, present: tuple[str, ...], absent: str) -> set[Module]:
    """The modules of those names that have no `absent` beside them."""
    own = modules(adapter)
    return {one for one in own if one.name in present and one._replace(name=absent) not in own}


# By fact, the parts of a fused layer that an adapter has, and the part that it lacks.
INCOMPLETE = {
    "q-without-v": (("q_proj",), "v_proj"),
    "kv-without-q": (("k_proj", "v_proj"), "q_proj"),
    "kv-a-without-q-a": (("kv_a_proj_with_mqa",), "q_a_proj"),
    "q-a-without-kv-a": (("q_a_proj",), "kv_a_proj_with_mqa"),
}


def family(case: ArchitectureCase) -> str | None:
    names = {launches.architecture(case), launches.text_config(case).get("model_type")}
    return next((name for name, one in FAMILIES.items() if names & {name, *one.architectures}), None)


def named(case: ArchitectureCase) -> set[str]:
    """The last names of the modules that the server is asked to wrap, and "all" if its flags or a config say so."""
    listed = [parsed(adapter.config).get("target_modules") or () for adapter in case.adapters]
    given = flag(case, "lora_target_modules") or [
        name for names in listed for name in (["all"] if isinstance(names, str) else names)
    ]
    own = {module.name for adapter in case.adapters for module in modules(adapter)}
    return own | set(map(_usual_name, given))


def _has_experts(case: ArchitectureCase) -> bool:
    counts = re.compile(r"(moe_)?(num|n)_(routed_|local_)?experts")
    return any(value for key, value in launches.text_config(case).items() if counts.fullmatch(key))


def _is_gated(case: ArchitectureCase) -> bool:
    text = launches.text_config(case)
    return (text.get("mlp_hidden_act") or text.get("hidden_act")) not in ("relu2", "xielu")


def _interleaves(case: ArchitectureCase) -> bool:
    name = family(case)
    return name is not None and FAMILIES[name].interleaved


def _halves_named(case: ArchitectureCase) -> int:
    names = named(case) if _has_experts(case) else set()
    return 2 if "all" in names else bool(names & _FIRST_HALF) + ("down_proj" in names)


def max_rank(case: ArchitectureCase) -> int:
    return int(flag(case, "max_lora_rank") or max((parsed(a.config)["r"] for a in case.adapters), default=0))


def _rank_of_the_pool(case: ArchitectureCase) -> int:
    """Unless it is told, a server goes by the adapters that it starts with."""
    early = tuple(adapter for adapter in case.adapters if adapter.loaded == "at-start-up")
    return max_rank(replace(case, adapters=early or case.adapters))


def _may_fuse_shared_expert(case: ArchitectureCase) -> bool:
    """SGLang decides that by the model and the card."""
    text = launches.text_config(case)
    has_one = text.get("n_shared_experts") or text.get("shared_expert_intermediate_size")
    return bool(has_one) and _has_experts(case) and not flag(case, "disable_shared_experts_fusion")


def _is_shared_outer(case: ArchitectureCase, adapter: SavedAdapter) -> bool:
    tensors = _of_experts(adapter)
    if any(len(tensor.shape) == 3 and tensor.shape[0] == 1 for tensor in tensors):
        return True
    # A server that is told so takes expert 0's matrix for the shared one, if no other expert has its own.
    templates = Counter(for_any_expert(t.key) for t in tensors if expert_of(t.key) is not None)
    is_alone = (expert_of(t.key) == 0 and templates[for_any_expert(t.key)] == 1 for t in tensors)
    return bool(flag(case, "experts_shared_outer_loras")) and any(is_alone)


def _of_experts(adapter: SavedAdapter) -> list[SavedTensor]:
    return [t for t in adapter.tensors if (module := module_of(t)) and module.scope == "experts"]


def _pool_is_shared_outer(case: ArchitectureCase) -> bool:
    early = (adapter for adapter in case.adapters if adapter.loaded == "at-start-up")
    return bool(flag(case, "experts_shared_outer_loras")) or any(_is_shared_outer(case, one) for one in early)


def _expert_names(adapter: SavedAdapter) -> set[str]:
    return {module.name for module in modules(adapter) if module.scope == "experts"}


def _ranks_for_a_kv_head(case: ArchitectureCase) -> float:
    heads = launches.text_config(case).get("num_key_value_heads")
    ranks: int = flag(case, "tp_size", 1) // flag(case, "attn_dp_size", 1)
    return ranks / heads if type(heads) is int and heads else 0


def _schedules_on_several_ranks(case: ArchitectureCase) -> bool:
    return bool(flag(case, "tp_size", 1) * flag(case, "pp_size", 1) > flag(case, "attn_dp_size", 1))


OF_CASES: dict[str, Callable[[ArchitectureCase], object]] = {
    "tp": lambda c: flag(c, "tp_size", 1) > 1,
    "ep": lambda c: flag(c, "ep_size", 1) > 1,
    "dp": lambda c: flag(c, "attn_dp_size", 1) > 1,
    "copies-end-apart": lambda c: flag(c, "enable_lora_overlap_loading") and _schedules_on_several_ranks(c),
    "drains-by-two-clocks": lambda c: flag(c, "lora_drain_wait_threshold") and _schedules_on_several_ranks(c),
    "replicated-kv": lambda c: _ranks_for_a_kv_head(c) > 1,
    "kv-heads-on-two-ranks": lambda c: _ranks_for_a_kv_head(c) == 2,
    "experts": _has_experts,
    "gated-experts": lambda c: _has_experts(c) and _is_gated(c),
    "adapted-experts": lambda c: any(map(_of_experts, c.adapters)),
    "wrapped-experts": lambda c: (
        _halves_named(c) or (_has_experts(c) and flag(c, "lora_backend") == "triton_v2")
    ),
    "half-of-the-experts-named": lambda c: _halves_named(c) == 1,
    "ungated-up-proj-listed": lambda c: not _is_gated(c) and named(c) & {"all", "up_proj"} == {"up_proj"},
    "fused-shared-expert": lambda c: _may_fuse_shared_expert(c) and _halves_named(c),
    "automatic-moe-runner": lambda c: _has_experts(c) and flag(c, "moe_runner_backend", "auto") == "auto",
    "virtual-experts": lambda c: flag(c, "lora_use_virtual_experts"),
    "odd-max-rank": lambda c: _rank_of_the_pool(c).bit_count() > 1 and _rank_of_the_pool(c) > 8,
    "declared-shared-outer": lambda c: flag(c, "experts_shared_outer_loras"),
    "strict-loading": lambda c: flag(c, "lora_strict_loading"),
    "whole-dense-mlps": lambda c: flag(c, "moe_dense_tp_size") == 1 and flag(c, "tp_size", 1) > 1,
    "weight-update": lambda c: c.updated,
    "image": lambda c: c.image,
    "quantized": launches.is_quantized,
    "transformers-fallback": lambda c: flag(c, "model_impl") == "transformers",
}


def ups_without_gate(case: ArchitectureCase, adapter: SavedAdapter) -> set[Module]:
    return lacking(adapter, ("up_proj",), "gate_proj") if _is_gated(case) else set()


def _differs(pattern: str, default: str) -> Callable[[ArchitectureCase, SavedAdapter], bool]:
    return lambda _, a: any(
        v != parsed(a.config)[default] for v in (parsed(a.config).get(pattern) or {}).values()
    )


def _changes_base_weights(adapter: SavedAdapter) -> bool:
    return str(parsed(adapter.config).get("init_lora_weights")).startswith(
        ("pissa", "olora", "corda", "loftq")
    )


def is_lora_bias(tensor: SavedTensor) -> bool:
    return tensor.key.endswith(".bias") and ".lora_B." in tensor.key


def is_for_an_unknown_module(tensor: SavedTensor) -> bool:
    module = module_of(tensor)
    return module.name in ROUTERS if module else tensor.fill == "constant" and not is_saved_module(tensor.key)


def is_of_another_table(tensor: SavedTensor) -> bool:
    return "lora_embedding" in tensor.key and not re.search(
        r"\.(embed_tokens|lm_head|unembed_tokens)\.", tensor.key
    )


def unlisted_vocabulary(adapter: SavedAdapter) -> set[Module]:
    """The embeddings and the LM head, if it has weights for them and its list of targets does not name them."""
    listed = parsed(adapter.config).get("target_modules")
    if not isinstance(listed, list):
        return set()
    unlisted = {"embed_tokens", "lm_head"} - set(map(_usual_name, listed))
    return {module for module in modules(adapter) if module.name in unlisted}


def _skipped_vocabulary(case: ArchitectureCase, adapter: SavedAdapter) -> set[str]:
    own = {module.name for module in modules(adapter)}
    if any(map(is_of_another_table, adapter.tensors)):
        own.add("embed_tokens")
    return (named(case) & {"embed_tokens", "lm_head"}) - own


def _is_one_sided(adapter: SavedAdapter) -> bool:
    return ("down_proj" in _expert_names(adapter)) != bool(_expert_names(adapter) & _FIRST_HALF)


# Forms of an adapter that leave SGLang's loader with tensors under a name that no buffer has.
UNPLACED = (
    "other-tensors",
    "peft-experts",
    "plain-up-name",
    "kv-without-q",
    "kv-a-without-q-a",
    "gateless-up",
)
OF_ADAPTERS: dict[str, Callable[[ArchitectureCase, SavedAdapter], object]] = {
    **{fact: lambda _, a, parts=parts: lacking(a, *parts) for fact, parts in INCOMPLETE.items()},
    "below-max-rank": lambda c, a: parsed(a.config)["r"] < _rank_of_the_pool(c),
    "rslora": lambda c, a: parsed(a.config).get("use_rslora") and parsed(a.config)["r"] > 1,
    "alpha-pattern": _differs("alpha_pattern", "lora_alpha"),
    "rank-pattern": _differs("rank_pattern", "r"),
    "activated": lambda c, a: parsed(a.config).get("alora_invocation_tokens"),
    "changed-base-weights": lambda c, a: _changes_base_weights(a),
    "repeated-layers": lambda c, a: parsed(a.config).get("layer_replication"),
    "other-tensors": lambda c, a: launches.strays(a) or any(one.name in ROUTERS for one in modules(a)),
    "unknown-modules": lambda c, a: any(map(is_for_an_unknown_module, a.tensors)),
    "saved-modules": lambda c, a: any(is_saved_module(stray.key) for stray in launches.strays(a)),
    "empty-tensors": lambda c, a: any(map(launches.is_empty, a.tensors)),
    "other-files": lambda c, a: a.other_file,
    "unlisted-vocabulary": lambda c, a: unlisted_vocabulary(a),
    "lora-bias": lambda c, a: any(map(is_lora_bias, a.tensors)),
    "base-copies": lambda c, a: any(is_base_copy(tensor.key) for tensor in a.tensors),
    "gateless-up": ups_without_gate,
    "up-without-gate": lambda c, a: any(one.scope != "experts" for one in ups_without_gate(c, a)),
    "experts-up-without-gate": lambda c, a: any(one.scope == "experts" for one in ups_without_gate(c, a)),
    "unplaced-tensors": lambda c, a: any(OF_ADAPTERS[fact](c, a) for fact in UNPLACED),
    "peft-experts": lambda c, a: "experts" in _expert_names(a),
    "plain-up-name": lambda c, a: not _is_gated(c) and "up_proj" in _expert_names(a),
    "separate-gate-up": lambda c, a: _interleaves(c) and _expert_names(a) & {"gate_proj", "up_proj"},
    "one-sided-experts": lambda c, a: _is_one_sided(a),
    "experts-down-only": lambda c, a: _expert_names(a) == {"down_proj"},
    "adapted-shared-expert": lambda c, a: any(module.scope == "shared" for module in modules(a)),
    "embedding-under-another-name": lambda c, a: any(map(is_of_another_table, a.tensors)),
    "skips-a-vocabulary-target": _skipped_vocabulary,
    "shared-outer": _is_shared_outer,
    "shared-and-numbered": lambda c, a: (
        any(len(t.shape) == 3 and expert_of(t.key) is None for t in _of_experts(a) if not t.copies)
        and any(t.copies or expert_of(t.key) is not None for t in _of_experts(a))
    ),
    "undeclared-shared-outer": lambda c, a: _is_shared_outer(c, a) and not _pool_is_shared_outer(c),
    "per-expert-in-a-shared-outer-pool": lambda c, a: (
        _expert_names(a) - {"experts"} and _pool_is_shared_outer(c) and not _is_shared_outer(c, a)
    ),
    "loaded-late": lambda c, a: a.loaded != "at-start-up",
    "sent-as-tensors": lambda c, a: a.loaded == "as-tensors",
}


def quantization(case: ArchitectureCase) -> str | None:
    """The method, as far as the flags or the config name it. compressed-tensors has many, which its format tells."""
    stored = launches.text_config(case).get("quantization_config")
    stored = stored if isinstance(stored, dict) else {}
    method = flag(case, "quantization") or stored.get("quant_method")
    return stored.get("format", method) if method == "compressed-tensors" else method


def possible() -> set[str]:
    """The fixed facts."""
    return {*OF_CASES, *OF_ADAPTERS}


def of(case: ArchitectureCase, adapter: int | None) -> set[str]:
    adapters = [one for index, one in enumerate(case.adapters) if adapter in (None, index)]
    targets = {f"{m.scope}.{m.name}".lstrip(".") for one in case.adapters for m in modules(one)}
    settings = {
        "family": family(case),
        "backend": flag(case, "lora_backend", "csgmv"),
        "dtype": flag(case, "dtype"),
        "quantization": quantization(case),
    }
    return (
        {name for name, has in OF_CASES.items() if has(case)}
        | {name for name, has in OF_ADAPTERS.items() if any(has(case, one) for one in adapters)}
        | {f"{name}={value}" for name, value in settings.items() if value}
        | {f"target={target}" for target in targets}
        | {ARCHITECTURE + launches.architecture(case)}
    )
