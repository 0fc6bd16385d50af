"""Imports SGLang without starting CUDA, which no fork survives. A new worker then takes one second, not ten."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import Any

import torch

# Empty outside `answering_queries`.
_current: dict[str, Any] = {}


class NoGpu(Exception):
    """The message is one line that names the cause."""


def _in_a_child(function: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def _answers() -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise NoGpu(f"--device cuda needs a GPU that torch can use, and torch {torch.__version__} sees none")
    properties = torch.cuda.get_device_properties(0)
    fields = {name: getattr(properties, name) for name in dir(properties) if not name.startswith("_")}
    plain = {name: value for name, value in fields.items() if isinstance(value, int | str)}
    asked = ("is_available", "device_count", "current_device", "get_device_name", "get_device_capability")
    return {name: getattr(torch.cuda, name)() for name in asked} | {
        "get_device_properties": SimpleNamespace(**plain)
    }


@functools.cache
def _answers_of_a_child() -> dict[str, Any]:
    answers: dict[str, Any] = _in_a_child(_answers)
    return answers


@contextlib.contextmanager
def answering_queries() -> Iterator[None]:
    """Inside, questions about the GPU get the answers that a child process got."""
    answers = _current
    answers.update(_answers_of_a_child())

    def answering(name: str, stock: Any) -> Any:
        # A module may keep this function, so it has to turn into the real one.
        return lambda *args, **kwargs: answers[name] if answers else stock(*args, **kwargs)

    stock = {name: getattr(torch.cuda, name) for name in answers}
    vars(torch.cuda).update({name: answering(name, function) for name, function in stock.items()})
    # torch.get_device_module() asks the driver directly.
    accelerator, torch._C._get_accelerator = torch._C._get_accelerator, lambda *_: torch.device("cuda")
    try:
        yield
    finally:
        torch._C._get_accelerator = accelerator
        answers.clear()
        vars(torch.cuda).update(stock)


def _touch_the_gpu() -> None:
    torch.ones(1, device="cuda").item()


def children_can_use_cuda() -> bool:
    try:
        _in_a_child(_touch_the_gpu)
    except Exception:
        return False
    return True
