"""Stands in for torch_memory_saver, which unmaps a GPU's memory by tag. Here released memory is poisoned."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..bridge.features import need_module
from .host_memory import tensors_in
from .usage import note


@dataclass
class _Allocation:
    tag: str
    is_backed_up: bool
    backup: torch.UntypedStorage | None = None


_allocations = weakref.WeakKeyDictionary[torch.UntypedStorage, _Allocation]()


class _Region(TorchDispatchMode):
    def __init__(self, tag: str, enable_cpu_backup: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tag, self._is_backed_up = tag, enable_cpu_backup

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not any(returned.alias_info for returned in operator._schema.returns):
            for tensor in tensors_in([result]):
                _allocations[tensor.untyped_storage()] = _Allocation(self._tag, self._is_backed_up)
        return result


def _tagged(tag: str) -> Iterator[tuple[torch.UntypedStorage, _Allocation]]:
    note("memory-saver")
    return ((storage, one) for storage, one in list(_allocations.items()) if one.tag == tag)


def _poison(storage: Any) -> None:
    """Every float of such bytes is NaN, and every integer -1."""
    storage.fill_(0xFF)


def _pause(tag: str) -> None:
    for storage, allocation in _tagged(tag):
        allocation.backup = storage.clone() if allocation.is_backed_up else None
        _poison(storage)


def _resume(tag: str) -> None:
    """What was written in the meantime is lost too."""
    for storage, allocation in _tagged(tag):
        if allocation.backup is None:
            _poison(storage)
        else:
            storage.copy_(allocation.backup)
        allocation.backup = None


def install() -> None:
    """Call it in an engine's first process."""
    adapter = need_module("sglang.srt.utils.torch_memory_saver_adapter")
    adapter.import_error = None
    adapter.torch_memory_saver = SimpleNamespace(configure_subprocess=contextlib.nullcontext)
    adapter._memory_saver = SimpleNamespace(region=_Region, pause=_pause, resume=_resume, enabled=True)
