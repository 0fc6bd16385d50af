"""Runs a batch through the wrapped layers."""

import contextlib
import functools
import itertools
from typing import Any
from unittest import mock

import torch

from ....cases import activations
from ....cases.observations import Observation
from ....models.sites import Site
from ..tensors import Rows
from . import absorbed, batches
from .graphs import Graphs
from .probe import Probe
from .server import ServerRank


def _forward_of(server: ServerRank, site: Site) -> Any:
    module = server.modules.at(site)
    if site.name == "lm_head" and not hasattr(module, "base_layer"):
        # Without a wrapper, the logits processor reads the head's weight itself.
        return functools.partial(torch.nn.functional.linear, weight=module.weight)
    return module.forward


def call_each(
    server: ServerRank, graphs: Graphs, step: int, sites: tuple[Site, ...], seen: Observation
) -> None:
    probe, batch = Probe(server, step, seen), activations.batch_at(server.case, step)
    for site in sites:
        live = list(range(len(activations.row_requests(batch, site))))
        # A prefill graph ends before the LM head.
        if site.name != "lm_head" or batch.mode != "prefill":
            forward = functools.partial(graphs.run, batch, site, _forward_of(server, site))
            probe.feed(site, Rows.leading(live, graphs.rows(batch)), forward)
        elif not graphs.capturing:
            probe.feed(site, Rows.leading(live, len(live)), _forward_of(server, site))
        if site.name == "kv_b_proj" and server.case.absorbs(batch):
            absorbed.call_both_halves(server, graphs, step, batch, site, seen)


def _probed(probe: Probe, site: Site, rows: Rows) -> contextlib.AbstractContextManager[object]:
    module = probe.server.modules.at(site)
    stock = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        rest = args[2 if site.experts else 1 :]
        keywords = {name: kwargs[name] for name in kwargs if name not in ("hidden_states", "topk_output")}
        return probe.feed(site, rows, lambda *planted: stock(*planted, *rest, **keywords))

    return mock.patch.object(module, "forward", forward)


def run_decoder(
    server: ServerRank, forward_batch: Any, step: int, sites: tuple[Site, ...], seen: Observation
) -> None:
    """Under DP attention the model's own forward pass says which tokens a layer sees, and how they are padded."""
    batch = activations.batch_at(server.case, step)
    counts = list(forward_batch.global_num_tokens_cpu)
    starts = [0, *itertools.accumulate(counts)]
    lengths = [sum(request.tokens for request in batch.on_rank(rank)) for rank in range(len(counts))]
    placed = [
        start + offset for start, length in zip(starts, lengths, strict=False) for offset in range(length)
    ]
    gathered = Rows(starts[-1], list(range(batch.tokens)), placed)
    local = Rows.leading(server.own_rows(batch), counts[server.context.dp_rank])
    probe = Probe(server, step, seen)
    with contextlib.ExitStack() as stack:
        for site in sites:
            stack.enter_context(_probed(probe, site, local if site.group == "attention" else gathered))
        request_lengths = [request.tokens for request in batch.on_rank(server.context.dp_rank)]
        stack.enter_context(batches.forward_pass(server.runner, forward_batch, request_lengths))
        server.model.model(forward_batch.input_ids, forward_batch.positions, forward_batch)
