"""Tells which tensors would be in the host's memory, and which calls would make the host wait for a GPU.

Each rule is what torch 2.11 did in a capture on an H100. `tests/capture_rules.py` holds either device to them.
"""

from typing import Any

import torch

# A tensor on the host gives this very object as its device. Any other stands for the GPU.
HOST = torch.device("cpu")
_READS_VALUES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
    *(f"__{name}__" for name in ("bool", "int", "float", "index", "contains", "array", "repr", "format")),
}
_SHAPED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
# These read a tensor that is given for a number. Each has the count of its leading arguments that are data.
_TAKES_NUMBERS = {
    **dict.fromkeys(("arange", "zeros", "ones", "empty", "full"), 0),
    **dict.fromkeys(("narrow", "view", "reshape", "expand", "new_zeros", "new_empty", "new_full"), 1),
    **dict.fromkeys(("masked_fill", "masked_fill_"), 2),
}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
MOVES = {"to", "cpu", "as_tensor", "asarray"}


def tensors_in(values: Any) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, slice):
            found += tensors_in((value.start, value.stop, value.step))
    return found


def put_on_the_host(tensor: torch.Tensor, pinned: bool = False) -> torch.Tensor:
    vars(tensor.untyped_storage())["host_memory"] = "pinned" if pinned else "pageable"
    return tensor


def _memory_of(tensor: torch.Tensor) -> str | None:
    """None for a tensor on the GPU. So is any whose making was not watched."""
    return vars(tensor.untyped_storage()).get("host_memory")


def is_pinned(tensor: torch.Tensor) -> bool:
    return _memory_of(tensor) == "pinned"


def is_on_the_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not _memory_of(value)


def names_the_host(device: Any, by_lora: bool) -> bool:
    """The rest of SGLang, which knows that it runs on a CPU, says "cpu" for the GPU too."""
    return device is HOST or (by_lora and type(device) is str and device == "cpu")


def lands_on_the_host(name: str, args: Any, kwargs: dict[str, Any], by_lora: bool) -> bool:
    """Whether the call's results would be in the host's memory. The rest of SGLang leaves out devices on a CPU."""
    places = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
    for place in places:
        if isinstance(place, torch.Tensor):
            return not is_on_the_gpu(place)
        if isinstance(place, str | torch.device):
            return names_the_host(place, by_lora)
    given = tensors_in([*args, *kwargs.values()])
    return name == "cpu" or (not any(map(is_on_the_gpu, given)) if given else by_lora)


def is_blocking(args: Any, kwargs: dict[str, Any]) -> bool:
    return not (kwargs.get("non_blocking") or any(value is True for value in args))


def _why_a_copy_waits(source: torch.Tensor, to_the_host: bool, pinned: bool, blocks: bool) -> str | None:
    if to_the_host != is_on_the_gpu(source) or not source.numel() or (pinned and not blocks):
        return None
    return f"a {'blocking copy' if pinned else 'copy'} {'to' if to_the_host else 'from'} the host's memory"


def _why_indexing_waits(tensor: torch.Tensor, index: Any, *value: Any) -> str | None:
    parts = index if isinstance(index, tuple) else (index,)
    on_the_gpu = [part for part in tensors_in(parts) if is_on_the_gpu(part)]
    if not is_on_the_gpu(tensor):
        return "a read by the host" if on_the_gpu or any(map(is_on_the_gpu, value)) else None
    if any(
        isinstance(part, list) or (getattr(part, "ndim", 0) and not is_on_the_gpu(part)) for part in parts
    ):
        return "an index in the host's memory"
    if any(not part.ndim for part in on_the_gpu):
        return "a number that is read from a tensor"
    sets_a_number = bool(value) and not is_on_the_gpu(value[0]) and not getattr(value[0], "ndim", 0)
    if any(part.dtype is torch.bool for part in on_the_gpu):
        # That much is a masked fill.
        return None if sets_a_number and len(on_the_gpu) == 1 else "a shape that depends on values"
    if sets_a_number:
        # A slice is filled, and anything else gets a copy of the number.
        return "a copy from the host's memory" if on_the_gpu or not tensor[index].ndim else None
    return _why_a_copy_waits(value[0], False, False, blocks=True) if tensors_in(value) else None


def _is_shaped_by_values(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    given = len(args) + len(kwargs)
    if name == "repeat_interleave":
        repeats = kwargs.get("repeats", args[min(len(args) - 1, 1)])
        return isinstance(repeats, torch.Tensor) and "output_size" not in kwargs
    return (
        name in _SHAPED_BY_VALUES
        or (name in ("where", "one_hot") and given == 1)
        or (name == "histc" and given < 4)
    )


def why_the_host_waits(name: str, args: Any, kwargs: dict[str, Any], to_the_host: bool) -> str | None:
    """None if a capture allows the call."""
    if name in ("__getitem__", "__setitem__"):
        return _why_indexing_waits(*args)
    if name == "copy_" and isinstance(args[1], torch.Tensor):
        pinned = any(map(is_pinned, args[:2]))
        return _why_a_copy_waits(args[1], not is_on_the_gpu(args[0]), pinned, is_blocking(args, kwargs))
    if name in MOVES and args and isinstance(args[0], torch.Tensor):
        blocks = is_blocking(args, kwargs)
        # torch pins the result of a copy that does not block.
        pinned = not blocks if to_the_host else is_pinned(args[0])
        return _why_a_copy_waits(args[0], to_the_host, pinned, blocks)
    if name in _FROM_DATA and args and not is_on_the_gpu(data := args[name == "new_tensor"]):
        is_empty = isinstance(data, list | tuple) and not data
        return None if to_the_host or is_empty else "a copy from the host's memory"
    if name in _TAKES_NUMBERS:
        numbers = tensors_in(args[_TAKES_NUMBERS[name] :])
        return "a number that is read from a tensor" if any(map(is_on_the_gpu, numbers)) else None
    if not any(map(is_on_the_gpu, tensors_in(args))):
        return None
    if name in _READS_VALUES:
        return "a read by the host"
    if name == "where" and not all(map(is_on_the_gpu, tensors_in(args))):
        return "a copy from the host's memory"
    return "a shape that depends on values" if _is_shaped_by_values(name, args, kwargs) else None
