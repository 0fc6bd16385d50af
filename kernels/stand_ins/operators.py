"""Watches torch's operators and Triton's kernels on a CPU, and puts them on the stand-ins for CUDA's streams."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode

from ..bridge.callers import Caller, caller
from ..interpreter import accesses, launches
from . import host_memory, streams
from .host_memory import HOST, is_on_the_gpu, tensors_in

_ABOUT_THE_SHAPE = {
    "size",
    "dim",
    "numel",
    "stride",
    "__len__",
    "is_contiguous",
    "data_ptr",
    "untyped_storage",
}
_IN_PLACE = {
    "__setitem__",
    "all_reduce",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "and", "or")),
}
_is_watching = False


def _offsets(shape: Any, strides: Any, first: Any, width: int) -> NDArray[np.int64]:
    steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)))
    return np.asarray(sum(steps, first) * width)


def _touch(
    tensor: torch.Tensor, writes: bool, pick: Callable[[torch.Tensor], Any] | None = None
) -> streams.Touch:
    """`pick` takes the elements that are touched out of a tensor of this shape."""
    layout, width = (tensor.shape, tensor.stride(), tensor.storage_offset()), tensor.itemsize

    def elements() -> tuple[NDArray[np.int64], int]:
        offsets = _offsets(*layout, width)
        return (pick(torch.from_numpy(offsets)).numpy() if pick else offsets), width

    return streams.Touch(writes, f"a tensor of shape {list(tensor.shape)}", elements)


def _touches(
    name: str, args: Any, kwargs: dict[str, Any], results: list[torch.Tensor]
) -> list[tuple[torch.UntypedStorage, streams.Touch]]:
    given = tensors_in([*args, *kwargs.values()])
    changes_the_first = (
        name in _IN_PLACE or kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
    )
    changed = given[:1] if changes_the_first else tensors_in([kwargs.get("out")])
    storages = [tensor.untyped_storage() for tensor in given]
    new = [tensor for tensor in results if tensor.untyped_storage() not in storages]
    if "empty" in name or (results and not new and not changed):
        # An allocation or a view.
        return []
    picks: dict[int, Any] = {}
    if name in ("__getitem__", "__setitem__"):
        picks[id(args[0])] = lambda whole, index=args[1]: whole[index]
    elif name == "index_select":
        picks[id(args[0])] = lambda whole, rest=args[1:]: whole.index_select(*rest, **kwargs)
    reads_nothing = name.endswith("_like") or name.startswith("new_") or not (new or changed)
    read = [] if reads_nothing else given[bool(changes_the_first) :]
    return [
        (tensor.untyped_storage(), _touch(tensor, writes, picks.get(id(tensor))))
        for writes, tensors in ((False, read), (True, changed + new))
        for tensor in tensors
        if is_on_the_gpu(tensor)
    ]


def _wait_for_the_stream(why: str, name: str, by: Caller, blocks: bool) -> None:
    # The base model takes other paths on a CPU, and the suite's own code would not be there.
    if by.is_lora or by.module.startswith("sglang.kernels."):
        streams.forbid(f"{why}, by {name}")
    if by.is_sglang and blocks and not streams.is_current_stream_capturing():
        streams.current_stream().record_event().synchronize()


class _Watcher(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ABOUT_THE_SHAPE:
            return func(*args, **kwargs)
        if name == "__get__":
            value = func(*args)
            is_a_device = type(value) is torch.device
            return HOST if is_a_device and not is_on_the_gpu(args[0]) else value
        by = caller()
        if func is torch.device:
            is_host = len(args) == 1 and host_memory.names_the_host(args[0], by.is_lora)
            return HOST if is_host else func(*args, **kwargs)
        if getattr(func, "__module__", None) == "torch._ops.sglang":
            # Its Python function is watched, call by call.
            return func(*args, **kwargs)
        to_the_host = host_memory.lands_on_the_host(name, args, kwargs, by.is_lora)
        why = host_memory.why_the_host_waits(name, args, kwargs, to_the_host)
        result = func(*args, **kwargs)
        if name in host_memory.MOVES and args and result is args[0] and to_the_host == is_on_the_gpu(result):
            # On a CPU a move returns its source.
            result = result.clone()
        results = tensors_in([result])
        for tensor in results if to_the_host else ():
            if is_on_the_gpu(tensor):
                host_memory.put_on_the_host(tensor, pinned=not host_memory.is_blocking(args, kwargs))
        if touches := _touches(name, args, kwargs, results):
            streams.launch(name, by, touches)
        if why:
            _wait_for_the_stream(why, name, by, host_memory.is_blocking(args, kwargs))
        return result


def _elements_of(own: list[accesses.Access]) -> tuple[NDArray[np.int64], int]:
    return np.concatenate([access.offsets() for access in own]), max(access.width for access in own)


def _note_kernel(kernel: str) -> None:
    alike = collections.defaultdict(list)
    for _, access in accesses.log:
        alike[access.region, access.verb != "reads"].append(access)
    touches = [
        (region.storage, streams.Touch(writes, region.name, functools.partial(_elements_of, own)))
        for (region, writes), own in alike.items()
    ]
    streams.launch(kernel, caller(), touches)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    global _is_watching
    _is_watching, launches.end_listeners[:] = True, [_note_kernel]
    try:
        with _Watcher():
            yield
    finally:
        _is_watching, launches.end_listeners[:] = False, []


def inside_a_custom_operator() -> contextlib.AbstractContextManager[object]:
    """torch sets a mode aside while it runs an operator."""
    return _Watcher() if _is_watching else contextlib.nullcontext()
