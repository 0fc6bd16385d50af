"""Calls the MoE LoRA kernels through the hooks that SGLang's MoE runner calls."""

import dataclasses

import numpy as np
import torch

from ...strategies.cases import activations
from ...strategies.cases.observations import Observation, Spot
from ...strategies.cases.sites import Site, targeted_sites
from ...strategies.cases.types import Batch
from ..bridge import models
from ..bridge.graphs import Graphs
from ..bridge.probes import Absent, find
from ..bridge.server import Server
from .taps import Rows, as_array


def _run_layer(server: Server, step: int, rows: Rows, sites: list[Site], seen: Observation) -> None:
    case, device = server.case, server.seat.device
    build_hooks = find("build_lora_hooks", "sglang.srt.lora.lora_moe_runners")
    if build_hooks is None:
        raise Absent("this release has no MoE LoRA hooks")
    routing = activations.routing(case, step, sites[0].layer)
    routes = routing.experts.shape[1]
    experts = torch.from_numpy(rows.spread(routing.experts, np.arange(routes))).to(device, torch.int32)
    weights = torch.from_numpy(rows.spread(routing.weights)).to(device, torch.float32)
    info = server.modules.at(sites[0])._get_lora_info()
    if case.model.fused_shared_expert:
        # As the wrapper reports it for a base layer that counts its shared expert.
        info = dataclasses.replace(info, num_experts=case.model.experts + 1)
    hooks = None
    for site in sites:
        values = activations.site_input(case, step, site).reshape(len(rows.taken), -1)
        hidden = models.as_tensor(rows.spread(values).reshape(-1, site.inputs), case.server.dtype, device)
        output = models.as_tensor(rows.spread(activations.hook_output(case, step, site)), case.server.dtype, device)
        inputs = (hidden, weights, experts)
        originals = [tensor.clone() for tensor in inputs]
        hooks = hooks or build_hooks(hidden, info, experts)
        if hook := hooks.after_gate_up if site.split == "outputs" else hooks.after_down:
            hook(hidden, output, weights, experts)
        spot = Spot(server.seat.rank, step, site.layer, site.name)
        seen.tensors[spot] = as_array(output[rows.placed])
        if not all(map(torch.equal, inputs, originals)):
            seen.overwritten.append(spot)


def call_hooks(server: Server, graphs: Graphs, step: int, batch: Batch, seen: Observation) -> None:
    by_layer: dict[int | None, list[Site]] = {}
    for site in targeted_sites(server.case):
        if site.experts:
            by_layer.setdefault(site.layer, []).append(site)
    for sites in by_layer.values():
        with graphs.running(batch) as count:
            _run_layer(server, step, Rows.leading(list(range(batch.tokens)), count), sites, seen)
