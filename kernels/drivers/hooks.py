"""The `hooks` driver: hands the MoE hooks buffers laid out as the pool's are.

With no model and no manager, a case takes milliseconds.
"""

import functools
import itertools
from typing import Any

import numpy as np
import torch

from ...cases.activations import batch_at
from ...cases.sites import targeted_sites
from ...cases.types import Batch, ServingCase
from ...cases.weights import low_rank
from ...models.registry import sites
from ...models.sites import Site
from ..bridge import files, models, runtime
from ..bridge.features import call, need
from ..cuda.guard_bands import guard
from ..stand_ins import tiles
from ..stand_ins.usage import note
from . import moe_hooks
from .interface import Driver, HookCall, OnBatch
from .manager import pool

# The kernels' launchers read the server's arguments, though nothing in them that a case chooses.
_ANY_SERVER = ServingCase("moe-kernels")


def _slot(case: ServingCase, adapter: int | None) -> int:
    """Counted from the end, where an overrun leaves the buffer. With no slot left, the base model gets -1."""
    return case.server.slots - 1 - (len(case.adapters) if adapter is None else adapter)


def _buffers(case: ServingCase, site: Site, device: str) -> list[torch.Tensor]:
    slots, max_rank, outer = case.server.slots, case.max_rank, case.pool_is_shared_outer
    a_experts, b_experts = (
        1 if outer and site.split == shared else site.experts for shared in ("outputs", "inputs")
    )
    a = np.zeros((slots, a_experts, len(site.parts), max_rank, site.inputs), np.float32)
    b = np.zeros((slots, b_experts, len(site.parts), site.parts[0].rows, max_rank), np.float32)
    free = max(0, _slot(case, None))
    a[:free] = b[:free] = pool.POISON
    for index, adapter in enumerate(case.adapters):
        for position, part in enumerate(site.parts):
            if update := low_rank(case, index, site, part):
                a[_slot(case, index), :, position, : adapter.rank] = update.a
                b[_slot(case, index), :, position, :, : adapter.rank] = update.b * update.scale
    return [
        guard(files.as_tensor(side, case.server.dtype, device).flatten(2, 3), "an adapter buffer")
        for side in (a, b)
    ]


def _lora_info(case: ServingCase, batch: Batch, weights: dict[str, torch.Tensor], device: str) -> Any:
    slots = [_slot(case, request.adapter) for request in batch.requests]
    lengths = [request.tokens for request in batch.requests]
    ranks = [0] * case.server.slots
    for index in {request.adapter for request in batch.requests if request.adapter is not None}:
        ranks[_slot(case, index)] = case.adapters[index].rank
    routing = {
        "seg_indptr": [0, *itertools.accumulate(lengths)],
        "req_to_lora": slots,
        "lora_ranks": ranks,
        "adapter_enabled": [rank > 0 for rank in ranks],
        "token_lora_mapping": np.repeat(slots, lengths),
    }
    return call(
        need("LoRAInfo", "sglang.srt.lora.lora_moe_runners"),
        **weights,
        **{name: torch.tensor(values, dtype=torch.int32, device=device) for name, values in routing.items()},
        max_lora_rank=case.max_rank,
        num_experts=case.model.experts,
        has_active_lora=any(ranks),
        experts_shared_outer_loras=case.pool_is_shared_outer,
        lora_use_virtual_experts=case.server.virtual_experts,
    )


class HooksDriver(Driver):
    # The pool's buffers, by the names that the hooks know them by.
    _weights: dict[str, torch.Tensor]

    def start(self) -> None:
        case, context = self.case, self.context
        note("bare-buffers")
        moe_hooks.builder()
        tiles.use_those_of(case.server.tiles_of)
        if not runtime.is_in_force(_ANY_SERVER, context):
            runtime.enter(_ANY_SERVER, context, models.load_config(_ANY_SERVER.model, "float16"))
        self._weights = {}
        for site in (site for site in sites(case.model) if site.experts):
            # A hook reads its own buffers alone.
            a, b = (
                _buffers(case, site, context.device) if site in targeted_sites(case) else [torch.empty(0)] * 2
            )
            name = site.module.removesuffix("_proj")
            self._weights |= {f"{name}_lora_a_weights": a, f"{name}_lora_b_weights": b}

    def serve(self, on_batch: OnBatch) -> None:
        for step in range(len(self.case.steps)):
            on_batch(step, self.seen)

    def rows(self, step: int) -> int:
        return batch_at(self.case, step).tokens

    def call_hooks(self, step: int, given: HookCall) -> list[torch.Tensor]:
        batch = batch_at(self.case, step)
        info = functools.partial(_lora_info, self.case, batch, self._weights, self.context.device)
        tensors = (given.inputs, given.outputs, given.routing_weights, given.experts)
        return moe_hooks.add_updates(self.case.model, given.sites, info, *tensors)
