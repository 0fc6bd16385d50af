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
from ....models.keys import is_elsewhere
from ...bridge.features import SetUpError, around, need
from ...stand_ins import formats, usage
from ..manager import pool


def manager_class() -> Any:
    return need("LoRAManager", "sglang.srt.lora.lora_manager")


def _matrices_of(layer: Any) -> list[tuple[int, ...]]:
    """The outputs and inputs of each on this rank. A quantized weight is packed, so its shape does not say."""
    is_plain = not formats.is_quantized(layer)
    if hasattr(layer, "shard_indices"):
        is_head = isinstance(layer, need("ParallelLMHead", "sglang.srt.layers.vocab_parallel_embedding"))
        head = layer.shard_indices.num_org_elements, layer.embedding_dim
        return [head if is_head else (layer.embedding_dim, layer.org_vocab_size)]
    if hasattr(layer, "moe_runner_config"):
        if is_plain:
            return [tuple(weight.shape[-2:]) for weight in (layer.w13_weight, layer.w2_weight)]
        hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition
        return [((1 + layer.moe_runner_config.is_gated) * inner, hidden), (hidden, inner)]
    if is_plain:
        return [tuple(layer.weight.shape)]
    outputs = getattr(layer, "output_size_per_partition", layer.output_size)
    return [(outputs, getattr(layer, "input_size_per_partition", layer.input_size))]


def _shapes(layer: Any, matrix: tuple[int, ...], a: Any, b: Any) -> tuple[tuple[int, ...], ...]:
    """A wrapper may be for the first parts of a layer alone, and only their rows of the matrix then count."""
    is_for_first_parts = b.shape[-2] in itertools.accumulate(getattr(layer, "output_partition_sizes", ()))
    return (b.shape[-2] if is_for_first_parts else matrix[0], matrix[1]), tuple(a.shape), tuple(b.shape)


def _held_by(module: Any, buffers: list[torch.Tensor]) -> list[torch.Tensor]:
    """The pool's buffers that the wrapper has, under whatever names, in the order that it got them."""
    pooled = set(map(id, buffers))
    tensors = (value for value in vars(module).values() if isinstance(value, torch.Tensor))
    return list({id(one): one for one in tensors if id(one) in pooled or id(one._base) in pooled}.values())


def _wrappers(manager: Any) -> Iterator[Wrapper]:
    kind = need("BaseLayerWithLoRA", "sglang.srt.lora.layers")
    sides = [pool.all_buffers(manager.memory_pool, side) for side in "AB"]
    for name, module in manager.base_model.named_modules():
        if isinstance(module, kind):
            layer, (a, b) = module.base_layer, (_held_by(module, buffers) for buffers in sides)
            matrices = _matrices_of(layer) if module.set_lora else []
            if not len(a) == len(b) == len(matrices):
                raise SetUpError(
                    f"{name} has {len(matrices)} matrices, and {len(a + b)} of the pool's buffers"
                )
            shapes = tuple(_shapes(layer, *one) for one in zip(matrices, a, b, strict=True))
            buffer = (os.getpid(), id(a[0])) if a else None
            yield Wrapper(torch.distributed.get_rank(), name, shapes, buffer, getattr(layer, "top_k", 0))


def _unfilled(model: Any) -> set[str]:
    """They still hold the poison of `torch.empty`. A bias that the checkpoint lacks is none, and becomes zero."""
    names = set()
    for name, values in model.named_parameters():
        if not values.is_meta and not is_elsewhere(name) and values.isnan().any():
            if name.endswith(".bias"):
                values.data.zero_()
            else:
                names.add(name)
    return names


def leave_note(folder: Path, seen: Observation) -> None:
    seen.stand_ins |= usage.used
    with (folder / f"{os.getpid()}.notes").open("ab") as file:
        file.write(pickle.dumps(seen))


def watch(case: ArchitectureCase, folder: Path) -> None:
    """Call before the engine starts."""
    markers = {stray.size for adapter in case.adapters for stray in launches.strays(adapter)}

    @around(manager_class(), "__init__")
    def start_and_look(start: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        start(manager, *args, **kwargs)
        leave_note(
            folder, Observation(wrappers=list(_wrappers(manager)), unfilled=_unfilled(manager.base_model))
        )

    @around(manager_class(), "fetch_new_loras")
    def fetch_and_look(fetch: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        fetch(manager, *args, **kwargs)
        slots = manager.memory_pool.uid_to_buffer_id.values() if case.checkpoint else ()
        if held := {
            value for value in markers for slot in slots if pool.holds(manager.memory_pool, slot, value)
        }:
            leave_note(folder, Observation(markers=held))


def collect(folder: Path, seen: Observation) -> None:
    for path in sorted(folder.glob("*.notes")):
        with path.open("rb") as file:
            while file.peek(1):
                seen.absorb(pickle.load(file))
    seen.wrappers.sort(key=lambda wrapper: wrapper.rank)
