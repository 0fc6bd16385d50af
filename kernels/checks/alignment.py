"""Calls the aligners, which sort routes into blocks, through the functions that the MoE LoRA code calls."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...cases.activations import alignment_routes
from ...cases.observations import Observation, Spot
from ...cases.types import AlignmentCase
from ..bridge.features import Absent, find, modules_named, need
from ..drivers.tensors import integers
from ..interpreter.bounds import OutOfBounds
from ..interpreter.launches import KernelError
from ..place import Place

Blocks = Iterator[list[int]]


def _blocks(
    order: torch.Tensor, experts: torch.Tensor, count: int, size: int
) -> Iterator[tuple[int, list[int]]]:
    if not 0 <= count <= min(len(order), len(experts) * size):
        raise KernelError("the aligner") from OutOfBounds(
            f"reports {count} places in blocks, and its buffers have {min(len(order), len(experts) * size)}",
            "outputs",
        )
    return zip(experts[: count // size].tolist(), order[:count].view(-1, size).tolist(), strict=True)


def _by_adapter(case: AlignmentCase, device: str) -> Blocks:
    name = "_naive_moe_lora_align_block_size" if case.path == "naive" else "moe_lora_align_block_size"
    align = find(name, "sglang.srt.lora.lora_moe_runners")
    if align is None:
        raise Absent(f"this release has no {case.path} aligner", name)
    routes = integers(alignment_routes(case), device)
    groups = case.experts
    if case.path == "naive":
        # It gives blocks to stray ids too. SGLang's own count of experts has room for those.
        groups += [case.remote_routes, case.routes_past_end].count(True)
    blocks = -(-(routes.numel() + groups * (case.block - 1)) // case.block)
    starts = integers([0, *itertools.accumulate(segment.tokens for segment in case.segments)], device)
    slots = integers([segment.slot for segment in case.segments], device)
    enabled = integers([1] * case.slots, device)
    given = (routes, starts, slots, case.experts, case.block, case.slots, blocks * case.block, blocks)
    if case.path == "naive":
        order, experts, counts = align(*given, enabled, device)
    else:
        order, experts, counts = (
            torch.empty(case.slots * size, dtype=torch.int32, device=device)
            for size in (blocks * case.block, blocks, 1)
        )
        align(*given, order, experts, counts, enabled, integers(range(case.slots), device))
    for slot, count in enumerate(counts.tolist()):
        own = _blocks(order.view(case.slots, -1)[slot], experts.view(case.slots, -1)[slot], count, case.block)
        yield from ([slot, expert, *members] for expert, members in own)


def _cuda_aligner(virtual_experts: Any, total: int) -> Any:
    if total < 1024:
        (module, *_) = (m for m in modules_named("moe_align_block_size") if ".srt." in m.__name__)
        return module.moe_align_block_size
    return (
        getattr(virtual_experts, "_align_block_size_large", None) or virtual_experts._align_block_size_torch
    )


def _virtual(case: AlignmentCase, device: str) -> Blocks:
    module = next(
        (module for module in modules_named("virtual_experts") if "temp" not in module.__name__), None
    )
    if module is None:
        raise Absent("this release has no virtual experts", "virtual_experts")
    routes, total = alignment_routes(case), case.experts * case.slots
    slots = np.repeat(
        [segment.slot for segment in case.segments], [segment.tokens for segment in case.segments]
    )
    if case.path == "torch":
        align = getattr(module, "_align_block_size_torch", None)
        if align is None:
            raise Absent("this release has no torch aligner", "_align_block_size_torch")
        # This one is written to take an id past the last expert.
        shifted = np.where(routes < case.experts, routes + slots[:, None] * case.experts, total)
        virtual = integers(np.where(routes < 0, -1, shifted), device)
    else:
        align = _cuda_aligner(module, total)
        # SGLang decides which ids its CUDA aligners meet.
        virtual, *_ = need("_fused_virtual_topk_ids", module.__name__)(
            integers(routes, device), integers(slots, device), case.experts, False, case.slots
        )
    order, experts, count = align(virtual, case.block, total)
    for expert, members in _blocks(order, experts, int(count[0]), case.block):
        yield [*(divmod(expert, case.experts) if 0 <= expert < total else (0, -1)), *members]


def run(case: AlignmentCase, place: Place, seen: Observation) -> None:
    device = place.device
    if device != "cuda" and case.path == "classic":
        raise Absent("the CUDA aligners need a GPU")
    blocks = list((_virtual if case.path in ("virtual", "torch") else _by_adapter)(case, device))
    seen.tensors[Spot(0, 0, None, "alignment", "blocks")] = np.array(blocks).reshape(-1, 2 + case.block)
