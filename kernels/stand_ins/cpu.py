"""Lets code written for a GPU allocate and dispatch on a CPU."""

import builtins
import contextlib
import functools
import mmap
import re
from typing import Any
from unittest import mock

import torch
from torch.utils._device import _device_constructors

from ..bridge.features import find_module, need_module, replace_everywhere
from . import operators, streams, tiles
from .host_memory import is_pinned, put_on_the_host
from .usage import note

_MAP_NORESERVE = 0x4000


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    note("pinned-memory")
    return tensor if is_pinned(tensor) else put_on_the_host(tensor.clone(), pinned=True)


def _without_pinning(factory: Any) -> Any:
    @functools.wraps(factory)
    def allocate(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        tensor = factory(*args, **kwargs)
        return _pinned(tensor) if pin_memory else tensor

    return allocate


def _with_mixed_flags(factory: Any) -> Any:
    """torch poisons booleans with True alone, which passes for many a mask."""

    @functools.wraps(factory)
    def allocate(*args: Any, **kwargs: Any) -> Any:
        tensor = factory(*args, **kwargs)
        if tensor.dtype is torch.bool and tensor.is_contiguous():
            tensor.view(-1)[::2] = False
        return tensor

    return allocate


def prepare_torch() -> None:
    """Call before SGLang is imported."""
    # torch lists its factories once, by identity, to honour `with torch.device(...)`.
    _device_constructors()
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like"):
        setattr(torch, name, _without_pinning(getattr(torch, name)))
    torch.empty = _with_mixed_flags(torch.empty)
    torch.Tensor.pin_memory = _pinned  # type: ignore[method-assign, assignment]
    torch.Tensor.is_pinned = is_pinned  # type: ignore[method-assign, assignment]
    register: Any = torch.library.Library.impl

    def register_for_cpu_too(library: Any, name: Any, function: Any, key: str = "", **kwargs: Any) -> None:
        register(library, name, function, key, **kwargs)
        if library.ns == "sglang" and key == "CUDA":

            def on_cpu(*args: Any, **keywords: Any) -> Any:
                note("custom-op-dispatch")
                with operators.inside_a_custom_operator():
                    return function(*args, **keywords)

            register(library, name, on_cpu, "CPU", **kwargs)

    torch.library.Library.impl = register_for_cpu_too  # type: ignore[method-assign, assignment]


def _answer(value: Any) -> Any:
    def query(*_: Any, **__: Any) -> Any:
        note("device-queries")
        return value

    return query


def adapt_sglang() -> None:
    """Call after SGLang is imported."""
    from sglang.srt import utils

    answers = {"get_device": "cpu", "get_available_gpu_memory": 0.0}
    replacements = {getattr(utils, name): _answer(value) for name, value in answers.items()}
    rotary = find_module("sglang.srt.layers.rotary_embedding.factory", "sglang.srt.layers.rotary_embedding")

    def rotary_as_on_a_gpu(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        note("device-queries")
        return rotary.get_rope(*args, **kwargs)

    replace_everywhere(replacements | {rotary.get_rope_wrapper: rotary_as_on_a_gpu})
    need_module("sglang.srt.lora.mem_pool").is_pin_memory_available = _answer(True)


def lazy_memory(wanted: bool, least_bytes: int = 1 << 18) -> contextlib.AbstractContextManager[object]:
    """Makes large buffers take memory only where they are written to."""

    def allocate(factory: Any, *args: Any, **kwargs: Any) -> Any:
        outline = factory(*args, **kwargs | {"device": "meta"})
        if outline.nbytes < least_bytes or torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return factory(*args, **kwargs)
        note("lazy-memory")
        memory = mmap.mmap(-1, outline.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(memory, dtype=outline.dtype).view(outline.shape)

    lazy = {name: functools.partial(allocate, getattr(torch, name)) for name in ("empty", "zeros")}
    return mock.patch.multiple(torch, **lazy) if wanted else contextlib.nullcontext()  # type: ignore[call-overload]


class _Gpu(str):
    """What LoRA's code means by "cuda". It equals "cpu", and its type tells it from the host."""


class _Cuda:
    """What LoRA's code means by `torch.cuda`."""

    device = contextlib.nullcontext
    is_current_stream_capturing = staticmethod(streams.is_current_stream_capturing)

    def current_device(self) -> int:
        return 0

    def get_device_capability(self, _device: Any = None) -> tuple[int, int]:
        note("device-queries")
        return (10, 0) if re.search("B[23]00", tiles.card) else (9, 0)

    def __getattr__(self, name: str) -> Any:
        is_about_streams = "stream" in name.lower() or name in ("Event", "synchronize")
        return getattr(torch.cpu if is_about_streams and hasattr(torch.cpu, name) else torch.cuda, name)


def _is_cuda(owner: Any) -> Any:
    return (
        owner.device.type == vars(builtins)["__gpu__"] if isinstance(owner, torch.Tensor) else owner.is_cuda
    )


def answer_as_a_gpu() -> None:
    """`bridge/rewriting.py` has LoRA's code ask these."""
    streams.install()
    vars(builtins).update(__gpu__=_Gpu("cpu"), __cuda__=_Cuda(), __is_cuda__=_is_cuda)
    note("device-test")


def as_another_device() -> contextlib.AbstractContextManager[object]:
    """LoRA's tests for a GPU fail within it."""
    return mock.patch.object(builtins, "__gpu__", "cuda", create=True)
