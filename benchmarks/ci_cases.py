"""The cases that the ci profile draws on a CPU, outside pytest."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from typing import cast

from lora_conformance.cases.types import Case
from lora_conformance.fixtures.conforms import Conforms
from lora_conformance.fixtures.session import property_name
from lora_conformance.harness.search.profiles import PROFILES

_PROPERTIES = "lora_conformance.conformance"
_OF_THE_TARGET = ("test_architectures", "test_server")


def by_property(seed: int, scale: float = 1) -> Iterator[tuple[str, Iterator[Case]]]:
    """Each property's name, and its cases, which are drawn only when asked for.

    Properties that draw recipes, or for a server, are left out, since their cases depend on the target.
    """
    chapters = pkgutil.iter_modules(importlib.import_module(_PROPERTIES).__path__)
    for chapter in (chapter for chapter in chapters if chapter.name not in _OF_THE_TARGET):
        for function in vars(importlib.import_module(f"{_PROPERTIES}.{chapter.name}")).values():
            given = [(mark.name, mark.args[0]) for mark in getattr(function, "pytestmark", ()) if mark.args]
            if "cases" in (marks := dict(given)) and not {("needs", "gpu"), ("needs", "pinned")} & {*given}:
                conforms, name = Conforms(), property_name(f"{chapter.name}::{function.__name__}")
                test = functools.partial(function, conforms=conforms)
                drawn = conforms.drawn_by(test, name, seed, PROFILES["ci"].cases(marks["cases"], scale))
                yield name, cast(Iterator[Case], drawn)
