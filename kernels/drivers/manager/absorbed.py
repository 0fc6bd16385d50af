"""Calls the corrections that latent attention applies when it has absorbed kv_b_proj."""

import functools
from typing import Any

import numpy as np
import torch

from ....cases import activations
from ....cases.observations import Observation, Spot
from ....cases.types import Batch
from ....models.sites import Site
from ...bridge import files
from ...bridge.features import Absent, find_module
from ..tensors import Rows, as_array
from .graphs import Graphs
from .server import ServerRank


def _correct(server: ServerRank, site: Site, letter: str, inputs: torch.Tensor, output: torch.Tensor) -> Any:
    is_v2, attention = server.case.server.backend == "triton_v2", server.modules.attention_at(site)
    home = "sglang.srt.lora.dense.mla_correction" if is_v2 else "sglang.srt.lora.deepseek_mla_correction"
    if (module := find_module(home)) is None:
        raise Absent("this release cannot absorb an adapter on kv_b_proj", home)
    if letter == "q":
        # As the model has them: a slice of the queries, and the transpose of a product by head.
        inputs = torch.cat([inputs, inputs], dim=-1)[..., : inputs.shape[-1]]
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    else:
        output = output.flatten(1)
    if is_v2:
        return module.apply_correction(
            getattr(module, f"prepare_{letter}_correction")(attention, inputs), output
        )
    return getattr(module, f"apply_{letter}_correction")(attention, inputs, output)


def call_both_halves(
    server: ServerRank, graphs: Graphs, step: int, batch: Batch, site: Site, seen: Observation
) -> None:
    case, context = server.case, server.context
    rows = Rows.leading(list(range(batch.tokens)), graphs.rows(batch))
    for letter, (half, given) in zip("qv", activations.absorbed(case, step, site).items(), strict=True):
        own_heads = (
            np.split(rows.spread(values), case.layout.tp, axis=1)[context.rank]
            for values in (given.inputs, given.before)
        )
        tensors = (files.as_tensor(values, case.server.dtype, context.device) for values in own_heads)
        output = graphs.run(batch, (site, half), functools.partial(_correct, server, site, letter), *tensors)
        seen.tensors[Spot(context.rank, step, site.layer, half)] = as_array(output.flatten(1)[: batch.tokens])
