"""Pairs recipes with the architectures that a target registers, and makes a case of each pair."""

import copy
import functools
import itertools
import json
import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...cases import images, launch_facts, launches
from ...cases.recipes import AdapterRecipe, Recipe
from ...cases.types import ArchitectureCase, SavedAdapter
from ...models import served
from ...models.derived import configs, generated
from ...models.derived.adapters import Carried, Unfit
from ...models.derived.anatomy import Anatomy
from ...models.derived.twins import Derived
from ...models.published import CannotBuild
from ...models.registry import FAMILIES, SIMPLEST_DENSE
from . import adapter_folders

# The class through which SGLang serves a model with transformers' own code.
FALLBACK = "TransformersForCausalLM"
_PLAINEST = FAMILIES[SIMPLEST_DENSE].architectures[0]


def registered(root: Path) -> list[str]:
    """The target's architectures that transformers has too."""
    return sorted(name for name in served.entry_classes(root) if configs.is_known(name) or name == FALLBACK)


@functools.lru_cache(maxsize=2)
def _model(name: str, flips_tie: bool) -> Derived:
    config = copy.deepcopy(configs.default(_PLAINEST if name == FALLBACK else name))
    if flips_tie:
        tied = not config.get("tie_word_embeddings")
        config["tie_word_embeddings"] = configs.text_of(config)["tie_word_embeddings"] = tied
    return Derived(config)


def module_names(architecture: str) -> list[str]:
    """Raises CannotBuild."""
    return generated.names_in(_model(architecture, False).shallow)


def _names(model: Derived, recipe: AdapterRecipe) -> list[str]:
    if recipe.names:
        return list(recipe.names)
    every, draw = generated.names_in(model.shallow), random.Random(recipe.choice)
    attention, mlp, vocabulary = (
        list(filter(kind.fullmatch, every))
        for kind in (generated.ATTENTION, generated.MLP, generated.VOCABULARY)
    )
    if recipe.modules in ("some", "any"):
        among = every if recipe.modules == "any" else attention + mlp + vocabulary
        return draw.sample(among, draw.randint(1, len(among)))
    usual = {"attention": attention, "usual": attention + mlp}.get(
        recipe.modules, attention + mlp + vocabulary
    )
    return usual or every


def _adapter(model: Derived, twin: Anatomy, recipe: AdapterRecipe) -> SavedAdapter:
    names = [
        name for name in _names(model, recipe) if name not in generated.turned_down_by_peft(model.shallow)
    ]
    asked = {"r": recipe.rank, "lora_alpha": 2 * recipe.rank} | json.loads(json.dumps(dict(recipe.settings)))
    if "layer_replication" in asked:
        asked["layer_replication"][0][1] = len(model.whole.layer_kinds)
    carried = Carried(model, *generated.adapter(model.shallow, names, recipe.experts, asked))
    adapter = replace(carried.on(twin, carried.views[0]), loaded=recipe.loaded)
    if not launch_facts.modules(adapter):
        raise CannotBuild("the model has none of the modules drawn")
    return adapter


def case_of(name: str, recipe: Recipe) -> ArchitectureCase:
    """Raises CannotBuild."""
    model = _model(name, recipe.flips_tie)
    case = ArchitectureCase(recipe.check, "", gpu=recipe.gpu, seed=recipe.seed)
    twin = model.shallow if case.kind.allocates_only else model.narrow(recipe.tp)
    try:
        adapters = tuple(_adapter(model, twin, one) for one in recipe.adapters)
    except Unfit as reason:
        raise CannotBuild(f"PEFT's adapter {reason}") from None
    image = recipe.image and images.can_show(twin.config) and configs.takes_images(twin.config)
    checkpoint = () if case.kind.allocates_only else twin.checkpoint if image else twin.without_towers
    if recipe.folder:
        adapters = tuple(adapter_folders.EDITS[recipe.folder](one, checkpoint) for one in adapters)
    stored = (
        {"quantization_config": json.loads(recipe.quantization_config)} if recipe.quantization_config else {}
    )
    case = replace(
        case, config=json.dumps(twin.config | stored), checkpoint=checkpoint, adapters=adapters, image=image
    )
    is_late = any(adapter.loaded != "at-start-up" for adapter in adapters)
    listed = sorted({target for one in adapters for target in launches.parsed(one.config)["target_modules"]})
    flags: dict[str, Any] = {
        "enable_lora": True,
        "lora_backend": recipe.backend,
        "dtype": recipe.dtype,
        # The kernels' grids have programs for each slot.
        "max_device_loras": len(adapters) + 1,
        "tp_size": recipe.tp if recipe.tp > 1 else None,
        "ep_size": recipe.tp
        if recipe.ep and recipe.tp > 1 and launch_facts.OF_CASES["experts"](case)
        else None,
        "lora_target_modules": ["all"] if recipe.all_targets else listed if is_late else None,
        "max_lora_rank": max(one.rank for one in recipe.adapters) if is_late else None,
        "moe_runner_backend": None if recipe.automatic_runner else "triton",
        "quantization": recipe.quantization,
        "model_impl": served.FALLBACK if name == FALLBACK else None,
    }
    return launches.with_flags(case, **flags)


def plainest(recipe: Recipe) -> ArchitectureCase:
    """A case of the recipe's check that every release serves."""
    return case_of(_PLAINEST, Recipe(recipe.check))


def with_each_folder(recipes: Iterable[Recipe]) -> Iterator[tuple[str, Recipe]]:
    for recipe, folder in zip(recipes, itertools.cycle(adapter_folders.EDITS), strict=False):
        yield _PLAINEST, replace(recipe, folder=folder)


def pairs(
    recipes: Iterable[Recipe], root: Path, changed: Sequence[str], seed: str, stays_with_them: bool = False
) -> Iterator[tuple[str, Recipe]]:
    """First the `changed` models, each with a plain recipe and a drawn one. Then all in turn, in the seed's order."""
    order, drawn = list(changed) if changed and stays_with_them else registered(root), iter(recipes)
    random.Random(seed).shuffle(order)
    first = next(drawn)
    plain = Recipe(first.check, (AdapterRecipe("usual-and-vocabulary"),), backend=first.backend)
    for name in changed:
        yield from ((name, plain), (name, first))
    yield from zip(itertools.cycle(order), itertools.chain([first], drawn), strict=False)
