"""Keeps released names importable from where they were. docs/api.md says which those are.

An old module's name gives today's module itself, so that a constant which is set through it still takes effect.
"""

import importlib
import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal


def _today(path: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{path}")


def _families_with(capability: str) -> Callable[[], Any]:
    return lambda: _today("models.registry:families_that")(lambda family: getattr(family, capability))


def _serving_checks() -> Any:
    serving, kinds = _today("harness.checks.base:ServingCheck"), _today("cases.checks:kinds")()
    return Literal[tuple(name for name, kind in kinds.items() if isinstance(kind, serving))]


# An old module: the module that it is today, and where to find each of its names that this one lacks.
TABLE: dict[str, tuple[str, dict[str, str | Callable[[], Any]]]] = {
    "harness.crew": ("harness.workers.pool", {"Crew": "harness.workers.pool:WorkerPool"}),
    "harness.intake.model_config": ("harness.deployments.model_config", {}),
    "harness.messages": ("harness.workers.messages", {}),
    "harness.nursery": ("harness.workers.launcher", {"nursery": "harness.workers.launcher:fork_server"}),
    "strategies.cases.activations": ("cases.activations", {}),
    "strategies.cases.adapter_files": ("cases.adapter_files", {}),
    "strategies.cases.facts": ("cases.facts", {}),
    "strategies.cases.families": ("models.family", {"FAMILIES": "models.registry:FAMILIES"}),
    "strategies.cases.files": ("cases.files", {}),
    "strategies.cases.history": ("cases.history", {}),
    "strategies.cases.inputs": ("cases.inputs", {}),
    "strategies.cases.model_files": (
        "cases.model_files",
        {"hf_config": "models.registry:hf_config", "MAMBA_STATE": "models.sites:MAMBA_STATE"},
    ),
    "strategies.cases.noise": ("cases.noise", {}),
    "strategies.cases.observations": ("cases.observations", {}),
    "strategies.cases.refusals": ("cases.refusals", {}),
    "strategies.cases.sites": ("cases.sites", {"site_named": "models.registry:site_named"}),
    "strategies.cases.smaller": ("cases.smaller", {}),
    "strategies.cases.types": ("cases.types", {"Check": _serving_checks}),
    "strategies.cases.validity": (
        "cases.validity",
        {"DP_ATTENTION": _families_with("dp_attention"), "WHOLE_FORWARD": _families_with("whole_forward")},
    ),
    "strategies.cases.weights": ("cases.weights", {}),
    "strategies.cases.wording": ("cases.wording", {}),
    "strategies.shapes": ("cases.shapes", {}),
}
_OLD_FOLDERS = ("harness.intake", "strategies.cases")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, old = fullname.partition(".")
        if package != __package__ or old not in (*TABLE, *_OLD_FOLDERS):
            return None
        return importlib.util.spec_from_loader(fullname, self, is_package=old in _OLD_FOLDERS)

    def exec_module(self, module: ModuleType) -> None:
        if entry := TABLE.get(module.__name__.partition(".")[2]):
            home, elsewhere = _today(f"{entry[0]}:"), entry[1]
            for name, source in elsewhere.items():
                setattr(home, name, source() if callable(source) else _today(source))
            sys.modules[module.__name__] = home


sys.meta_path.insert(0, _Finder())
