"""Finds SGLang's features by looking for them. Version strings say nothing about a fork or a commit."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

UTILS = ("sglang.srt.utils", "sglang.srt.utils.common")


class Absent(Exception):
    """This release lacks what the case needs."""

    def __init__(self, message: str, symbol: str = "", is_environment: bool = False) -> None:
        """`symbol` is what was looked for in vain, if anything was. `is_environment` clears the release."""
        super().__init__(message)
        self.symbol, self.is_environment = symbol, is_environment


class SetUpError(Exception):
    """What is in force is not what the case asked for."""


class MovedSeam(SetUpError):
    """Something that every supported release has is not where the bridge looks for it."""


@functools.cache
def _imported(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def find_module(*names: str) -> Any:
    """The first of these modules that exists, or None."""
    return next((module for name in names if (module := _imported(name))), None)


def find(name: str, *modules: str) -> Any:
    """`name` from the first of these modules that has it, or None."""
    return next((getattr(module, name) for path in modules if hasattr(module := _imported(path), name)), None)


def need(name: str, *modules: str) -> Any:
    """Like `find`, for what no release may lack."""
    if (found := find(name, *modules)) is None:
        raise MovedSeam(f"there is no {name} in {' or '.join(modules)}")
    return found


def need_module(*names: str) -> Any:
    if (found := find_module(*names)) is None:
        raise MovedSeam(f"there is no module {' or '.join(names)}")
    return found


def first_attribute(owner: Any, *names: str) -> Any:
    for name in names:
        if hasattr(owner, name):
            return getattr(owner, name)
    raise MovedSeam(f"{type(owner).__name__} has no {' or '.join(names)}")


def sglang_modules() -> list[Any]:
    return [module for name, module in list(sys.modules.items()) if name.startswith("sglang.") and module]


def modules_named(last: str) -> list[Any]:
    return [module for module in sglang_modules() if module.__name__.endswith(f".{last}")]


@functools.lru_cache(maxsize=256)
def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def parameters(function: Callable[..., Any]) -> frozenset[str]:
    return _parameters(getattr(function, "__func__", function))


def call(function: Callable[..., Any], /, *args: Any, **offered: Any) -> Any:
    """Calls with those of the offered keywords that this release's signature takes."""
    taken = parameters(function)
    return function(*args, **{name: value for name, value in offered.items() if name in taken})


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts the decorated function in place of `owner.name`, for good. Its first argument is what it has replaced."""
    stock = getattr(owner, name)
    return lambda new: setattr(owner, name, functools.wraps(stock)(lambda *a, **k: new(stock, *a, **k)))


def replace_everywhere(replacements: dict[Any, Any]) -> None:
    """Rebinds functions in every SGLang module that has imported them by name. None is one that the release lacks."""
    by_identity = {id(old): new for old, new in replacements.items() if old is not None}
    for module in sglang_modules():
        for name, value in list(vars(module).items()):
            if id(value) in by_identity:
                setattr(module, name, by_identity[id(value)])
