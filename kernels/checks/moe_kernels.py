"""Calls the MoE LoRA kernels through the hooks that SGLang's MoE runner calls."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...strategies.cases import activations
from ...strategies.cases.noise import Floats
from ...strategies.cases.observations import Observation, Spot
from ...strategies.cases.sites import Site, targeted_sites
from ...strategies.cases.types import Batch, ServingCase
from ..bridge import models
from ..bridge.graphs import Graphs
from ..bridge.probes import Absent, find
from ..bridge.runtime import Seat
from ..bridge.server import Server
from ..guard_bands import guard
from .taps import Rows, as_array


def call_hooks_of_layer(
    case: ServingCase,
    seat: Seat,
    step: int,
    sites: list[Site],
    lora_info: Callable[[], Any],
    seen: Observation,
    graphs: Graphs | None = None,
) -> None:
    batch, device = activations.batch_at(case, step), seat.device
    build_hooks = find("build_lora_hooks", "sglang.srt.lora.lora_moe_runners")
    if build_hooks is None:
        raise Absent("this release has no MoE LoRA hooks")
    rows = Rows.leading(list(range(batch.tokens)), graphs.rows(batch) if graphs else batch.tokens)

    def placed(values: Floats) -> torch.Tensor:
        return guard(
            models.as_tensor(rows.spread(values), case.server.dtype, device), "a hook's input or output"
        )

    def add_updates(hiddens: list[Any], outputs: list[Any], weights: Any, experts: Any) -> list[Any]:
        info = lora_info()
        if case.model.fused_shared_expert:
            # As the wrapper reports it for a base layer that counts its shared expert.
            info = dataclasses.replace(info, num_experts=case.model.experts + 1)
        hooks = build_hooks(hiddens[0], info, experts)
        for site, hidden, output in zip(sites, hiddens, outputs, strict=True):
            if hook := hooks.after_gate_up if site.split == "outputs" else hooks.after_down:
                hook(hidden, output, weights, experts)
        return outputs

    routing = activations.routing(case, step, sites[0].layer)
    experts = torch.from_numpy(rows.spread(routing.experts, np.arange(routing.experts.shape[1]))).to(
        device, torch.int32
    )
    weights = torch.from_numpy(rows.spread(routing.weights)).to(device, torch.float32)
    hiddens = [
        placed(activations.site_input(case, step, site).reshape(batch.tokens, -1)).view(-1, site.inputs)
        for site in sites
    ]
    outputs = [placed(activations.hook_output(case, step, site)) for site in sites]
    originals = [tensor.clone() for tensor in (*hiddens, weights, experts)]
    arguments = (hiddens, outputs, weights, experts)
    outputs = graphs.run(batch, sites[0], add_updates, *arguments) if graphs else add_updates(*arguments)
    spots = [Spot(seat.rank, step, site.layer, site.name) for site in sites]
    seen.tensors |= {
        spot: as_array(output[: batch.tokens]) for spot, output in zip(spots, outputs, strict=True)
    }
    if not all(map(torch.equal, (*hiddens, weights, experts), originals)):
        seen.overwritten.append(spots[0])


def call_hooks(server: Server, graphs: Graphs, step: int, batch: Batch, seen: Observation) -> None:
    by_layer: dict[int | None, list[Site]] = {}
    for site in targeted_sites(server.case):
        if site.experts:
            by_layer.setdefault(site.layer, []).append(site)
    for sites in by_layer.values():
        # Looked up late: a release with no hooks has no such method either.
        def lora_info(site: Site = sites[0]) -> Any:
            return server.modules.at(site)._get_lora_info()

        call_hooks_of_layer(server.case, server.seat, step, sites, lora_info, seen, graphs)
