"""Looks into each rank's LoRA manager, in the scheduler's own process, and leaves notes in the engine's folder."""

import itertools
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ....cases import launches
from ....cases.observations import Observation, Wrapper
from ....cases.types import ArchitectureCase
from ...bridge.features import need
from ...stand_ins import usage
from ..manager import pool

# Of a wrapper: the base layer's weight, and the attributes that hold its A and its B.
_MATRICES = (
    ("weight", "A_buffer", "B_buffer"),
    ("weight", "A_buffer_qkv", "B_buffer_qkv"),
    ("weight", "A_buffer_gate_up", "B_buffer_gate_up"),
    ("w13_weight", "gate_up_lora_a_weights", "gate_up_lora_b_weights"),
    ("w2_weight", "down_lora_a_weights", "down_lora_b_weights"),
)


def manager_class() -> Any:
    return need("LoRAManager", "sglang.srt.lora.lora_manager")


def _shapes(layer: Any, weight: Any, a: Any, b: Any) -> tuple[tuple[int, ...], ...]:
    """A wrapper may be for the first parts of a layer alone, and only their rows of the weight then count."""
    is_for_first_parts = b.shape[-2] in itertools.accumulate(getattr(layer, "output_partition_sizes", ()))
    rows = b.shape[-2] if is_for_first_parts else weight.shape[-2]
    return (*weight.shape[:-2], rows, weight.shape[-1]), tuple(a.shape), tuple(b.shape)


def _wrappers(manager: Any) -> Iterator[Wrapper]:
    kind = need("BaseLayerWithLoRA", "sglang.srt.lora.layers")
    for name, module in manager.base_model.named_modules():
        if isinstance(module, kind):
            found = (
                (getattr(module.base_layer, weight, None), getattr(module, a, None), getattr(module, b, None))
                for weight, a, b in _MATRICES
            )
            held = [tensors for tensors in found if all(isinstance(one, torch.Tensor) for one in tensors)]
            shapes = tuple(_shapes(module.base_layer, *tensors) for tensors in held)
            yield Wrapper(torch.distributed.get_rank(), name, shapes, id(held[0][1]) if held else None)


def leave_note(folder: Path, seen: Observation) -> None:
    seen.stand_ins |= usage.used
    with (folder / f"{os.getpid()}.notes").open("ab") as file:
        file.write(pickle.dumps(seen))


def watch(case: ArchitectureCase, folder: Path) -> None:
    """Call before the engine starts."""
    kind = manager_class()
    start, fetch = kind.__init__, kind.fetch_new_loras
    markers = {stray.size for adapter in case.adapters for stray in launches.strays(adapter)}

    def start_and_look(manager: Any, *args: Any, **kwargs: Any) -> None:
        start(manager, *args, **kwargs)
        leave_note(folder, Observation(wrappers=list(_wrappers(manager))))

    def fetch_and_look(manager: Any, *args: Any, **kwargs: Any) -> None:
        fetch(manager, *args, **kwargs)
        slots = manager.memory_pool.uid_to_buffer_id.values() if case.checkpoint else ()
        if held := {
            value for value in markers for slot in slots if pool.holds(manager.memory_pool, slot, value)
        }:
            leave_note(folder, Observation(markers=held))

    kind.__init__, kind.fetch_new_loras = start_and_look, fetch_and_look


def collect(folder: Path, seen: Observation) -> None:
    for path in sorted(folder.glob("*.notes")):
        with path.open("rb") as file:
            while file.peek(1):
                seen.absorb(pickle.load(file))
    seen.wrappers.sort(key=lambda wrapper: wrapper.rank)
