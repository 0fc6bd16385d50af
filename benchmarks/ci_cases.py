"""The cases that the ci profile draws, outside pytest."""

import functools
import importlib
from collections.abc import Iterator
from pathlib import Path

import lora_conformance.conformance
from lora_conformance.fixtures.conforms import Conforms
from lora_conformance.strategies.cases.types import Case


def by_property(seed: int, scale: float = 1) -> Iterator[tuple[str, Iterator[Case]]]:
    for path in sorted(Path(next(iter(lora_conformance.conformance.__path__))).glob("test_*.py")):
        module = importlib.import_module(f"lora_conformance.conformance.{path.stem}")
        for name, function in vars(module).items():
            marks = {mark.name: mark.args[0] for mark in getattr(function, "pytestmark", ()) if mark.args}
            if "cases" in marks and marks.get("needs") not in ("gpu", "pinned"):
                conforms, full_name = Conforms(), f"{path.stem[5:]}/{name[5:]}"
                test = functools.partial(function, conforms=conforms)
                yield full_name, conforms.drawn_by(test, full_name, seed, round(marks["cases"] * scale))
