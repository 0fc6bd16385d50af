"""Runs the model's whole forward pass, through to the logprob of each token."""

import contextlib
from typing import Any

import torch

from ....cases.observations import Observation, Spot
from ....cases.types import Batch
from ..tensors import as_array
from . import batches
from .server import ServerRank


def score(server: ServerRank, forward_batch: Any, step: int, batch: Batch, seen: Observation) -> None:
    rank, lengths = server.context.rank, [request.tokens for request in batch.on_rank(server.context.dp_rank)]
    tokens = sum(lengths)

    def note_stream(layer: int) -> Any:
        def note(_norm: Any, _inputs: Any, output: Any) -> None:
            # The norm after a layer adds that layer's output to the residual, and returns the sum as well.
            if isinstance(output, tuple) and isinstance(output[1], torch.Tensor) and len(output[1]) >= tokens:
                seen.tensors[Spot(rank, step, layer, "hidden")] = as_array(output[1][:tokens])

        return note

    decoder = server.model.model
    norms = [*(layer.input_layernorm for layer in decoder.layers[1:]), decoder.norm]
    with contextlib.ExitStack() as stack:
        for layer, norm in enumerate(norms):
            stack.enter_context(norm.register_forward_hook(note_stream(layer)))
        stack.enter_context(batches.forward_pass(server.runner, forward_batch, lengths))
        output = server.model.forward(forward_batch.input_ids, forward_batch.positions, forward_batch)
    if tokens:
        seen.tensors[Spot(rank, step, None, "logprobs")] = as_array(output.input_token_logprobs[:tokens])
