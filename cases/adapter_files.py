"""A case's adapters as a trainer would save them: adapter_config.json and the tensors by key."""

import json
import re
from typing import Any

import numpy as np

from ..models.registry import family_of, sites
from ..models.sites import Part, Site
from . import noise
from .noise import Floats
from .sites import adapts
from .types import Adapter, Model, Override, ServingCase
from .weights import as_stored, base_weight, low_rank, shares_one_a

PEFT_PREFIX = "base_model.model."


def adapter_name(index: int) -> str:
    return chr(ord("a") + index) if index < 26 else f"z{index}"


def _stored_name(adapter: Adapter, site: Site, part: Part) -> str:
    if shares_one_a(adapter, site):
        return site.module
    # SGLang takes the first matrix of a non-gated expert under the gate's name.
    if site.experts and site.module == "gate_up_proj" and len(site.parts) == 1 and not adapter.plain_up_name:
        return "gate_proj"
    return part.name


def _modules(model: Model, adapter: Adapter) -> list[tuple[Site, str, tuple[Part, ...]]]:
    """Each module that has a tensor pair in the file, with the parts that the pair covers."""
    found: dict[tuple[Site, str], tuple[Part, ...]] = {}
    for site in sites(model):
        for part in site.parts:
            if adapts(adapter, site, part):
                key = (site, _stored_name(adapter, site, part))
                found[key] = (*found.get(key, ()), part)
    return [(site, name, parts) for (site, name), parts in found.items()]


def key_of(site: Site, name: str, side: str, expert: int | str | None = None) -> str:
    if site.name == "embed_tokens":
        return f"{PEFT_PREFIX}{site.parent}.{name}.lora_embedding_{side}"
    path = (site.parent, "" if expert is None else str(expert), name)
    return f"{PEFT_PREFIX}{'.'.join(filter(None, path))}.lora_{side}.weight"


def peft_expert_key(site: Site, side: str) -> str:
    """PEFT wraps the experts module once for each parameter."""
    return key_of(site, "base_layer" if site.module == "gate_up_proj" else "", side)


def _peft_expert_tensors(case: ServingCase, site: Site, a: Floats, b: Floats) -> dict[str, Floats]:
    """PEFT folds the expert axis into the rank."""
    if family_of(case.model).interleaved and site.module == "gate_up_proj":
        b = b.reshape(site.experts, 2, -1, b.shape[-1]).transpose(0, 2, 1, 3).reshape(b.shape)
    return {
        peft_expert_key(site, "A"): a.reshape(-1, site.inputs),
        peft_expert_key(site, "B"): b.transpose(1, 2, 0).reshape(site.rows, -1),
    }


def _module_tensors(
    case: ServingCase, index: int, site: Site, name: str, parts: tuple[Part, ...], stored: bool
) -> dict[str, Floats]:
    adapter, update_of = case.adapters[index], as_stored if stored else low_rank
    updates = [update for part in parts if (update := update_of(case, index, site, part))]
    a, b = updates[0].a, np.concatenate([update.b for update in updates], axis=-2)
    if site.experts and adapter.expert_format == "peft":
        return _peft_expert_tensors(case, site, a, b)
    if site.is_sink and adapter.flat_shared:
        return {key_of(site, name, "A"): np.hstack(list(a)), key_of(site, name, "B"): np.vstack(list(b))}
    shared_side = ("A" if site.split == "outputs" else "B") if adapter.shared_outer else None
    tensors = {}
    for side, matrix in (("A", a), ("B", b)):
        if site.experts and side == shared_side and adapter.outer_as_expert_0:
            tensors[key_of(site, name, side, 0)] = matrix[0]
        elif not site.experts or adapter.expert_format == "packed" or side == shared_side:
            tensors[key_of(site, name, side)] = matrix
        else:
            listed = (expert for expert in adapter.experts or range(site.experts) if expert < site.experts)
            tensors |= {key_of(site, name, side, expert): matrix[expert] for expert in listed}
    if adapter.base_copies and site.layer is None:
        path, base = ".".join(filter(None, (site.parent, name))), base_weight(case, site, parts[0])
        tensors[f"{PEFT_PREFIX}{path}.base_layer.weight"] = base.T if site.name == "embed_tokens" else base
    return tensors


def template_of(key: str) -> tuple[str, str]:
    """The key with "{}" for its expert's number, and that number, which is empty if there is none."""
    found = re.search(r"(?<=experts\.)\d+(?=\.)", key)
    return (key[: found.start()] + "{}" + key[found.end() :], found[0]) if found else (key, "")


def _renamed(renames: dict[str, str], key: str) -> str:
    template, expert = template_of(key)
    return renames[template].replace("{}", expert) if template in renames else key


def stray_value(position: int) -> float:
    """Fills a stray tensor. Every dtype holds it exactly, and no other weight comes near it."""
    return 8192.0 + 64 * position


def adapter_tensors(case: ServingCase, index: int, stored: bool = False) -> dict[str, Floats]:
    """With `stored`, as they are written for the server. See `weights.as_stored`."""
    adapter = case.adapters[index]
    renames = dict(adapter.renames)
    items = [
        (_renamed(renames, key) if renames else key, tensor)
        for site, name, parts in _modules(case.model, adapter)
        for key, tensor in _module_tensors(case, index, site, name, parts, stored).items()
    ]
    items += [
        (stray.key, np.full(stray.shape, stray_value(position)))
        for position, stray in enumerate(adapter.strays)
    ]
    return dict(noise.reordered(items, adapter.key_order))


def module_names(model: Model, adapter: Adapter) -> list[str]:
    """The names that --lora-target-modules needs for this adapter."""
    return sorted({site.module for site, _, _ in _modules(model, adapter)})


def _number(value: float) -> float:
    return int(value) if value % 1 == 0 else value


def _path_ending(site: Site, name: str) -> str:
    module = rf"(\d+\.)?{name}" if site.experts else name
    return f"{site.parent.rpartition('.')[2]}.{module}".lstrip(".")


def _pattern(model: Model, adapter: Adapter, entries: tuple[Override, ...]) -> dict[str, float]:
    """PEFT matches each key, as a regular expression, against the end of a module's path."""
    values = {entry.target: _number(entry.value) for entry in entries}
    return {
        _path_ending(site, name): values[part.target]
        for site, name, parts in _modules(model, adapter)
        for part in parts
        if part.target in values
    }


def adapter_config(model: Model, adapter: Adapter) -> dict[str, Any]:
    modules = _modules(model, adapter)
    as_parameters = [entry for entry in modules if entry[0].experts and adapter.expert_format == "peft"]
    wrapped = [
        (site, site.module if site.comes_whole else name)
        for site, name, parts in modules
        if (site, name, parts) not in as_parameters
    ]
    names = sorted({name for _, name in wrapped})
    paths = sorted({f"{site.parent}.{name}".lstrip(".") for site, name in wrapped})
    spellings = {
        "names": names,
        "paths": paths,
        "all-linear": "all-linear",
        "regex": rf".*\b({'|'.join(re.escape(name) for name in names)})",
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": adapter.rank,
        "lora_alpha": _number(adapter.alpha),
        "target_modules": spellings[adapter.target_spelling],
        "target_parameters": sorted({name for _, name, _ in as_parameters}) or None,
        "use_rslora": adapter.rslora,
        "rank_pattern": _pattern(model, adapter, adapter.rank_pattern),
        "alpha_pattern": _pattern(model, adapter, adapter.alpha_pattern),
    } | {name: json.loads(value) for name, value in adapter.settings}
