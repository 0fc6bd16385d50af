"""Calls an aligner, which sorts routes into blocks of one slot and one expert each."""

import itertools
import unittest

import torch
from sglang.kernels.ops.lora.moe import virtual_experts
from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size
from sglang.srt.lora import lora_moe_runners

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS = 1
SLOTS = 1
BLOCK = 16
# Each request's slot and its number of tokens.
REQUESTS = [[0, 1]]
# Each token's experts.
ROUTES = [[0]]


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def slots_of_tokens():
    return [slot for slot, tokens in REQUESTS for _ in range(tokens)]


def arguments(routes):
    blocks = -(-(routes.numel() + (EXPERTS + 2) * (BLOCK - 1)) // BLOCK)
    starts = integers([0, *itertools.accumulate(tokens for _, tokens in REQUESTS)])
    slots = integers([slot for slot, _ in REQUESTS])
    return routes, starts, slots, EXPERTS, BLOCK, SLOTS, blocks * BLOCK, blocks


def blocks_by_slot(order, experts, counts):
    """Each block's slot, its expert and its routes."""
    order, experts = order.view(SLOTS, -1, BLOCK).tolist(), experts.view(SLOTS, -1).tolist()
    for slot, count in enumerate(counts.tolist()):
        for expert, members in zip(experts[slot][: count // BLOCK], order[slot], strict=False):
            yield slot, expert, members


def align_naive(routes):
    align = lora_moe_runners._naive_moe_lora_align_block_size
    return blocks_by_slot(*align(*arguments(routes), integers([1] * SLOTS), DEVICE))


def align_classic(routes):
    *_, places, blocks = given = arguments(routes)
    outputs = [integers([0] * SLOTS * size) for size in (places, blocks, 1)]
    lora_moe_runners.moe_lora_align_block_size(
        *given, *outputs, integers([1] * SLOTS), integers(range(SLOTS))
    )
    return blocks_by_slot(*outputs)


def blocks_by_virtual_expert(align, virtual_ids):
    """Each block's slot, its expert and its routes."""
    total = SLOTS * EXPERTS
    order, experts, count = align(virtual_ids, BLOCK, total)
    blocks = order[: int(count[0])].view(-1, BLOCK).tolist()
    for expert, members in zip(experts.tolist(), blocks, strict=False):
        if 0 <= expert < total:
            yield *divmod(expert, EXPERTS), members


def align_torch(routes):
    shifted = routes + integers(slots_of_tokens())[:, None] * EXPERTS
    ids = torch.where(routes < 0, -1, torch.where(routes < EXPERTS, shifted, SLOTS * EXPERTS)).int()
    return blocks_by_virtual_expert(virtual_experts._align_block_size_torch, ids)


def align_virtual(routes):
    slots = integers(slots_of_tokens())
    ids, *_ = virtual_experts._fused_virtual_topk_ids(routes, slots, EXPERTS, False, SLOTS)
    return blocks_by_virtual_expert(moe_align_block_size, ids)


ALIGN = align_naive


class TestLoRAAligner(unittest.TestCase):
    def test_each_route_is_in_a_block_of_its_slot_and_expert(self):
        routes = integers(ROUTES)
        pairs = [
            (slot, expert) for slot, row in zip(slots_of_tokens(), ROUTES, strict=True) for expert in row
        ]
        expected = [
            (slot, expert, route) for route, (slot, expert) in enumerate(pairs) if 0 <= expert < EXPERTS
        ]
        got = [
            (slot, expert, route)
            for slot, expert, members in ALIGN(routes)
            for route in members
            if route < routes.numel() and 0 <= expert < EXPERTS
        ]
        print(
            f"expected {sorted({*expected} - {*got})[:8]}, got {sorted({*got} - {*expected})[:8]} in their place"
        )
        self.assertCountEqual(got, expected)


if __name__ == "__main__":
    unittest.main()
