"""Answers SGLang's questions about the GPU as a named card would, while it makes its decisions."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ...cases.launches import CARDS
from ..bridge.features import UTILS, find, need_module, parameters, sglang_modules
from .usage import note

_ABOUT_FUSION = re.compile(r"(?=.*shared_expert).*fus")


def _answers(name: str) -> dict[str, Any]:
    card = CARDS[name]
    major, minor = card.capability
    return {
        "is_cuda": True,
        "is_cuda_alike": True,
        "is_flashinfer_available": True,
        "is_sm80_supported": major == 8,
        "is_sm90_supported": major == 9,
        "is_hopper_with_cuda_12_3": major == 9,
        "is_sm100_supported": major == 10,
        "is_sm100_or_sm110_supported": major in (10, 11),
        "is_sm120_supported": major == 12,
        "is_blackwell_supported": major >= 10,
        "is_blackwell": major >= 10,
        "get_device": "cuda",
        "get_device_sm": 10 * major + minor,
        "get_device_capability": card.capability,
        "get_device_name": f"NVIDIA {name}",
        "get_device_memory_capacity": card.gigabytes * 1024,
        "get_nvgpu_memory_capacity": card.gigabytes * 1024,
        "get_cuda_version": (13, 0),
        "cpu_has_amx_support": False,
    }


class _Questions:
    """Keeps the places where SGLang's modules have a question, since finding them takes longer than a start-up."""

    def __init__(self) -> None:
        self.answers: dict[str, Any] = {}
        found = {name: find(name, *UTILS, "sglang.srt.utils.device") for name in _answers(next(iter(CARDS)))}
        self._real = {name: function for name, function in found.items() if function}
        self._pretended = {name: (functools.partial(self._answer, name)) for name in self._real}
        self._names = {
            id(one): name for table in (self._real, self._pretended) for name, one in table.items()
        }
        self._searched: set[str] = set()
        self._places: list[tuple[dict[str, Any], str, str]] = []

    def _answer(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A function that was kept from a pretence may be called after it."""
        return self.answers[name] if self.answers else self._real[name](*args, **kwargs)

    def search_new_modules(self) -> None:
        """One that was imported during a pretence gets the real functions."""
        new = sys.modules.keys() - self._searched
        self._searched |= new
        for variables in (
            vars(module) for name in new if name.startswith("sglang.") and (module := sys.modules[name])
        ):
            for key, value in variables.items():
                if name := self._names.get(id(value)):
                    variables[key] = self._real[name]
                if name or key == "_is_cuda":
                    self._places.append((variables, key, name or key))

    @contextlib.contextmanager
    def answered_as_by(self, card: str) -> Iterator[None]:
        self.search_new_modules()
        before = [(variables, key, variables[key]) for variables, key, _ in self._places]
        self.answers = _answers(card)
        for variables, key, name in self._places:
            variables[key] = self._pretended.get(name, True)
        try:
            yield
        finally:
            for variables, key, value in before:
                variables[key] = value
            self.answers = {}
            self.search_new_modules()


questions = functools.cache(_Questions)


@contextlib.contextmanager
def pretending(name: str) -> Iterator[None]:
    if questions().answers:
        yield
        return
    note("card")
    card = CARDS[name]
    major, minor = card.capability
    properties = SimpleNamespace(major=major, minor=minor, total_memory=card.gigabytes << 30, name=name)
    with contextlib.ExitStack() as stack:
        stack.enter_context(questions().answered_as_by(name))
        stack.enter_context(
            mock.patch.object(torch.cuda, "get_device_capability", lambda *_: card.capability)
        )
        stack.enter_context(mock.patch.object(torch.cuda, "get_device_properties", lambda *_: properties))
        stack.enter_context(mock.patch.object(torch.cuda, "current_device", lambda: 0))
        yield


def offer_its_formats() -> None:
    """Call it while pretending; it is never undone. SGLang lists the formats that it takes when it is imported."""
    module = need_module("sglang.srt.layers.quantization")
    listed = module.QUANTIZATION_METHODS
    listed.update(importlib.reload(module).QUANTIZATION_METHODS)


def _quantization(settings: dict[str, Any] | None) -> Any:
    """A twin's weights are plain, but whether SGLang fuses depends on the real ones' format."""
    # Several formats cannot be set up without their packages. SGLang then decides as for plain weights.
    with contextlib.suppress(Exception):
        kind = find("get_quantization_config", "sglang.srt.layers.quantization")
        return settings and kind(settings["quant_method"]).from_config(dict(settings))
    return None


def _decides_fusion(name: str, member: Any) -> bool:
    """Whether a method decides on fusion: its name says so, or SGLang asks it before there is a model."""
    if isinstance(member, classmethod | staticmethod) and isinstance(member.__func__, FunctionType):
        return bool(_ABOUT_FUSION.match(name)) or "hf_config" in parameters(member.__func__)
    return isinstance(member, FunctionType) and bool(_ABOUT_FUSION.match(name))


def fuse_as_on(name: str, quantization: dict[str, Any] | None) -> None:
    """For good: each model class that has been imported decides on shared-expert fusion as on that card."""

    def on_the_card(stock: Any, method: str) -> Any:
        @functools.wraps(stock)
        def decide(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(stock).bind(*args, **kwargs)
            with pretending(name):
                if given.arguments.get("quant_config", False) is None and _ABOUT_FUSION.match(method):
                    given.arguments["quant_config"] = _quantization(quantization)
                return stock(*given.args, **given.kwargs)

        return decide

    modules = (module for module in sglang_modules() if ".models." in module.__name__)
    kinds = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for kind in (kind for kind in kinds if ".models." in kind.__module__):
        for method, stock in list(vars(kind).items()):
            if _decides_fusion(method, stock):
                is_bound = not isinstance(stock, FunctionType)
                wrapped = on_the_card(stock.__func__ if is_bound else stock, method)
                setattr(kind, method, type(stock)(wrapped) if is_bound else wrapped)
