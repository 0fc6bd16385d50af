"""Finds the described families: every module of this folder that has a `FAMILY`."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from ..cases.types import Dtype, Model
from .family import Config, Family
from .sites import Site, vocabulary


def _described() -> list[Family]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    families: list[Family] = [module.FAMILY for module in modules if hasattr(module, "FAMILY")]
    return sorted(families, key=lambda family: (family.complexity, family.name))


FAMILIES = {family.name: family for family in _described()}


def families_that(can: Callable[[Family], object]) -> tuple[str, ...]:
    """Their names, from the simplest up."""
    return tuple(name for name, family in FAMILIES.items() if can(family))


SIMPLEST_DENSE = families_that(lambda family: not family.may_have_experts)[0]
SIMPLEST_MOE = families_that(lambda family: family.always_has_experts)[0]


def family_of(model: Model) -> Family:
    return FAMILIES[model.family]


@lru_cache(maxsize=64)
def sites(model: Model) -> tuple[Site, ...]:
    """Every site of the model, in the order that a forward pass meets them."""
    family = family_of(model)
    embedding, head = vocabulary(model, family.embedding)
    decoder = [site for index in range(len(model.layers)) for site in family.layer_sites(model, index)]
    return (embedding, *decoder, head)


def site_named(model: Model, layer: int | None, name: str) -> Site:
    return next(site for site in sites(model) if site.layer == layer and site.name == name)


def hf_config(model: Model, dtype: Dtype) -> Config:
    return family_of(model).hf_config(model, dtype)
