"""Graph capture and replay on a CPU.

A replayed graph reads the tensors that it captured, with whatever they hold by now. Every Python value is
as it was at capture. Here the layers run eagerly, with LoRA's Python state put back to just that.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .usage import note

Snapshot = list[tuple[Any, dict[str, Any]]]


def snapshot(backend: Any, model: torch.nn.Module) -> Snapshot:
    """Of LoRA's objects: its backend, its wrappers, and those that they hold."""
    found: dict[int, tuple[Any, dict[str, Any]]] = {}
    waiting = [backend, *model.modules()]
    while waiting:
        owner = waiting.pop()
        is_loras = type(owner).__module__.startswith("sglang.srt.lora")
        if is_loras and hasattr(owner, "__dict__") and id(owner) not in found:
            found[id(owner)] = (owner, dict(vars(owner)))
            waiting += vars(owner).values()
    return list(found.values())


def _restore(state: Snapshot) -> None:
    for owner, attributes in state:
        owner.__dict__.clear()
        owner.__dict__.update(attributes)


@contextlib.contextmanager
def replaying(captured: Snapshot) -> Iterator[None]:
    note("graph-replay")
    live = [(owner, dict(vars(owner))) for owner, _ in captured]
    _restore(captured)
    try:
        yield
    finally:
        _restore(live)
