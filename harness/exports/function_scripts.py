"""Reproductions of faults that no engine reaches. Each calls the one function."""

import itertools
from collections.abc import Iterator

from ...cases.activations import alignment_routes
from ...cases.types import AlignmentCase, MappingCase
from ...reference import routing
from . import source
from .source import literal

_CLOSING = ["", "", 'if __name__ == "__main__":', "    test_lora()"]
_INTEGERS = "    integers = lambda values: torch.tensor(values, dtype=torch.int32, device=DEVICE)"
_ANY_DEVICE = 'DEVICE = "cuda" if torch.cuda.is_available() else "cpu"'


def mapping(case: MappingCase) -> Iterator[str]:
    yield from ("import torch", "from sglang.srt.lora.backend.base_backend import _compute_moe_lora_info", "")
    yield 'DEVICE = "cpu"' if case.path == "fallback" else _ANY_DEVICE
    yield from ("", "", "def test_lora():", _INTEGERS, f"    ranks = integers({literal(case.slot_ranks)})")
    buffers = (
        f"integers([0] * {len(case.slot_ranks)}), integers([-1] * {case.buffer})"
        if case.buffer
        else "None, None"
    )
    yield f"    buffers = {buffers}"
    for step in case.steps:
        lengths = [segment.tokens for segment in step.segments]
        longest = max([-(-step.tokens // len(lengths)), *lengths]) if lengths else 0
        allowed = [sorted(slots) for slots in routing.allowed_slots(case, step)]
        yield f"    starts = integers({[0, *itertools.accumulate(lengths)]})"
        yield f"    slots = integers({[segment.slot for segment in step.segments]})"
        yield f"    _, got = _compute_moe_lora_info({step.tokens}, starts, ranks, slots, *buffers, max_len={longest})"
        yield "    # For each token, the slots that are right. -1 is for no adapter."
        yield from source.filled("allowed = [", map(literal, allowed), "]", "    ")
        yield '    print(f"expected one of {allowed}, got {got.tolist()}")'
        yield "    assert all(slot in slots for slot, slots in zip(got.tolist(), allowed, strict=True))"
    yield from _CLOSING


def _by_adapter(case: AlignmentCase) -> Iterator[str]:
    starts = [0, *itertools.accumulate(segment.tokens for segment in case.segments)]
    yield "    blocks = -(-(routes.numel() + (EXPERTS + 2) * (BLOCK - 1)) // BLOCK)"
    yield f"    given = routes, integers({starts}), integers({[one.slot for one in case.segments]}), EXPERTS, BLOCK, SLOTS"
    yield "    given += (blocks * BLOCK, blocks)"
    if case.path == "naive":
        yield "    order, experts, counts = _naive_moe_lora_align_block_size(*given, integers([1] * SLOTS), DEVICE)"
    else:
        yield "    order, experts, counts = (integers([0] * SLOTS * size) for size in (blocks * BLOCK, blocks, 1))"
        yield "    moe_lora_align_block_size(*given, order, experts, counts, integers([1] * SLOTS), integers(range(SLOTS)))"
    yield "    parts = zip(order.view(SLOTS, -1, BLOCK).tolist(), experts.view(SLOTS, -1).tolist(), counts.tolist())"
    yield "    blocks = [(s, e, m) for s, (ms, es, n) in enumerate(parts) for e, m in zip(es[: n // BLOCK], ms)]"


def _by_virtual_expert(function: str) -> Iterator[str]:
    yield "    shifted = torch.where(routes < EXPERTS, routes + integers(SLOT_OF)[:, None] * EXPERTS, SLOTS * EXPERTS)"
    yield f"    order, experts, count = {function}(torch.where(routes < 0, -1, shifted).int(), BLOCK, SLOTS * EXPERTS)"
    yield "    members = order[: int(count[0])].view(-1, BLOCK).tolist()"
    yield "    blocks = [(*divmod(e, EXPERTS), m) for e, m in zip(experts.tolist(), members) if 0 <= e < SLOTS * EXPERTS]"


def alignment(case: AlignmentCase) -> Iterator[str]:
    module, function = {
        "naive": ("srt.lora.lora_moe_runners", "_naive_moe_lora_align_block_size"),
        "classic": ("srt.lora.lora_moe_runners", "moe_lora_align_block_size"),
        "torch": ("kernels.ops.lora.moe.virtual_experts", "_align_block_size_torch"),
        "virtual": ("srt.layers.moe.moe_runner.triton_utils.moe_align_block_size", "moe_align_block_size"),
    }[case.path]
    yield from ("import torch", f"from sglang.{module} import {function}", "", _ANY_DEVICE)
    yield f"EXPERTS, SLOTS, BLOCK = {case.experts}, {case.slots}, {case.block}"
    yield "# For each token: its experts, and its adapter's slot."
    yield from source.filled("ROUTES = [", map(literal, alignment_routes(case).tolist()), "]")
    yield from source.filled(
        "SLOT_OF = [", (str(one.slot) for one in case.segments for _ in range(one.tokens)), "]"
    )
    yield from ("", "", "def test_lora():", _INTEGERS, "    routes = integers(ROUTES)")
    yield from _by_adapter(case) if case.path in ("naive", "classic") else _by_virtual_expert(function)
    yield "    places = enumerate((slot, expert) for slot, row in zip(SLOT_OF, ROUTES) for expert in row)"
    yield "    expected = sorted((slot, expert, place) for place, (slot, expert) in places if 0 <= expert < EXPERTS)"
    yield "    got = sorted((s, e, p) for s, e, m in blocks for p in m if p < routes.numel() and 0 <= e < EXPERTS)"
    yield '    print(f"expected {sorted({*expected} - {*got})[:8]}, got {sorted({*got} - {*expected})[:8]} in their place")'
    yield "    assert got == expected"
    yield from _CLOSING
