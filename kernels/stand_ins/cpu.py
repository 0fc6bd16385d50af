"""Lets code written for a GPU allocate and dispatch on a CPU."""

import contextlib
import functools
import mmap
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from ..bridge.features import find_module, replace_everywhere
from .usage import note

_LARGE = 1 << 18
_MAP_NORESERVE = 0x4000


def _without_pinning(factory: Any) -> Any:
    @functools.wraps(factory)
    def allocate(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        if pin_memory:
            note("pinned-memory")
        return factory(*args, **kwargs)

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


def _left_unpinned(tensor: torch.Tensor) -> torch.Tensor:
    note("pinned-memory")
    return tensor


def prepare_torch() -> None:
    """Call before SGLang is imported."""
    # torch lists its factories once, by identity, to honour `with torch.device(...)`.
    _device_constructors()
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like"):
        setattr(torch, name, _without_pinning(getattr(torch, name)))
    torch.empty = _with_mixed_flags(torch.empty)
    torch.Tensor.pin_memory = _left_unpinned  # type: ignore[method-assign, assignment]
    register: Any = torch.library.Library.impl

    def register_for_cpu_too(library: Any, name: Any, function: Any, key: str = "", **kwargs: Any) -> None:
        register(library, name, function, key, **kwargs)
        if library.ns == "sglang" and key == "CUDA":

            def on_cpu(*args: Any, **keywords: Any) -> Any:
                note("custom-op-dispatch")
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


def lazy_memory(wanted: bool) -> contextlib.AbstractContextManager[object]:
    """Makes large buffers take memory only where they are written to."""

    def allocate(factory: Any, *args: Any, **kwargs: Any) -> Any:
        outline = factory(*args, **kwargs | {"device": "meta"})
        if outline.nbytes < _LARGE or torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return factory(*args, **kwargs)
        note("lazy-memory")
        memory = mmap.mmap(-1, outline.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(memory, dtype=outline.dtype).view(outline.shape)

    lazy = {name: functools.partial(allocate, getattr(torch, name)) for name in ("empty", "zeros")}
    return mock.patch.multiple(torch, **lazy) if wanted else contextlib.nullcontext()  # type: ignore[call-overload]


class ClaimsCuda(torch.Tensor):
    """A CPU tensor that says it is on a GPU, to take a wrapper past its test of the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda")

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return True


class _AllocateOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # An inner `with torch.device("cuda")` has added its device by now.
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def pretend_cuda() -> Iterator[None]:
    note("device-test")
    with _AllocateOnCpu():
        yield
