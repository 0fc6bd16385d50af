"""Gives the MoE hooks an input and a base layer's output, and notes what they leave in it."""

import itertools

import numpy as np
import torch

from ...cases import activations
from ...cases.noise import Floats
from ...cases.observations import Observation, Spot
from ...cases.sites import targeted_sites
from ...cases.types import ServingCase
from ...models.sites import Site
from ..bridge import files
from ..cuda.guard_bands import guard
from ..drivers.interface import Driver, HookCall
from ..drivers.tensors import Rows, as_array
from .serving import on_each_rank


def _arguments(case: ServingCase, step: int, sites: list[Site], rows: Rows, device: str) -> HookCall:
    def placed(values: Floats) -> torch.Tensor:
        tensor = files.as_tensor(rows.spread(values), case.server.dtype, device)
        return guard(tensor, "a hook's input or output")

    def input_of(site: Site) -> torch.Tensor:
        by_token = activations.site_input(case, step, site).reshape(len(rows.taken), -1)
        return placed(by_token).view(-1, site.inputs)

    routing = activations.routing(case, step, sites[0].layer)
    experts = rows.spread(routing.experts, padding=np.arange(routing.experts.shape[1]))
    return HookCall(
        sites,
        inputs=[input_of(site) for site in sites],
        outputs=[placed(activations.hook_output(case, step, site)) for site in sites],
        routing_weights=torch.from_numpy(rows.spread(routing.weights)).to(device, torch.float32),
        experts=torch.from_numpy(experts).to(device, torch.int32),
    )


def _call_layer(driver: Driver, step: int, sites: list[Site], seen: Observation) -> None:
    tokens = activations.batch_at(driver.case, step).tokens
    rows = Rows.leading(list(range(tokens)), driver.rows(step))
    given = _arguments(driver.case, step, sites, rows, driver.context.device)
    read_only = (*given.inputs, given.routing_weights, given.experts)
    originals = [tensor.clone() for tensor in read_only]
    spots = [Spot(driver.context.rank, step, site.layer, site.name) for site in sites]
    for spot, output in zip(spots, driver.call_hooks(step, given), strict=True):
        seen.tensors[spot] = as_array(output[:tokens])
    if not all(map(torch.equal, read_only, originals)):
        seen.overwritten.append(spots[0])


@on_each_rank
def run(driver: Driver) -> None:
    hooked = [site for site in targeted_sites(driver.case) if site.experts]

    def call_layers(step: int, into: Observation) -> None:
        for _, sites in itertools.groupby(hooked, lambda site: site.layer):
            _call_layer(driver, step, list(sites), into)

    driver.serve(call_layers)
