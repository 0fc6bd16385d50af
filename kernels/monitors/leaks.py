"""Counts the tensors of an unloaded adapter that something still holds. An RL run unloads one in every step."""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ...cases.observations import Hazard, Locus
from ..bridge.features import around, need
from . import hazards


@dataclass
class _Unloaded:
    name: str
    storages: weakref.WeakSet[torch.UntypedStorage]
    # A copy or a batch that is under way may rightly hold them for a while.
    batches_of_grace: int = 1


_unloaded = weakref.WeakKeyDictionary[Any, list[_Unloaded]]()


def _storages_of(adapter: Any) -> weakref.WeakSet[torch.UntypedStorage]:
    """An adapter and its layers keep their tensors in plain dicts."""
    holders = (adapter, *getattr(adapter, "layers", ()))
    tables = (table for holder in holders for table in vars(holder).values() if isinstance(table, dict))
    values = (value for table in tables for value in table.values())
    return weakref.WeakSet(value.untyped_storage() for value in values if isinstance(value, torch.Tensor))


def _count(adapter: _Unloaded) -> None:
    if adapter.storages:
        gc.collect()
    if kept := len(adapter.storages):
        message = f"adapter {adapter.name} was unloaded, and {kept} of its tensors are still held"
        hazards.note(Hazard("wrong-state", Locus(aspect="kept tensors"), message))


def watch() -> None:
    kind = need("LoRAManager", "sglang.srt.lora.lora_manager")

    @around(kind, "unload_lora_adapter")
    def unload(stock: Any, manager: Any, reference: Any, *args: Any, **kwargs: Any) -> Any:
        uid = reference.lora_id
        storages = _storages_of(manager.loras[uid]) if uid in manager.loras else None
        result = stock(manager, reference, *args, **kwargs)
        if storages and result.success:
            _unloaded.setdefault(manager, []).append(_Unloaded(reference.lora_name, storages))
        return result

    @around(kind, "prepare_lora_batch")
    def prepare(stock: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
        for adapter in _unloaded.pop(manager, ()):
            if adapter.batches_of_grace:
                adapter.batches_of_grace -= 1
                _unloaded.setdefault(manager, []).append(adapter)
            else:
                _count(adapter)
        return stock(manager, *args, **kwargs)
