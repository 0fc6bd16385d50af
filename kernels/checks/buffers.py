"""Looks at the pool: the shapes of its buffers, and what a loaded slot holds."""

from ...strategies.cases.adapter_files import stray_value
from ...strategies.cases.observations import Observation, Spot
from ...strategies.cases.sites import targeted_sites
from ...strategies.cases.types import Batch
from ..bridge import pool
from ..bridge.probes import Absent
from ..bridge.server import Server
from .taps import as_array


def read_shapes(server: Server, seen: Observation) -> None:
    for site in targeted_sites(server.case):
        for side, tensor in pool.buffers(server.manager.memory_pool, site).items():
            seen.shapes[Spot(server.seat.rank, 0, site.layer, site.name, side)] = tuple(tensor.shape)


def read_slots(server: Server, seen: Observation) -> None:
    for index, adapter in enumerate(server.case.adapters):
        server.manager.fetch_new_loras({server.lora_id(index)})
        for site in targeted_sites(server.case):
            held = pool.held_weights(server.manager.memory_pool, site, server.slot_of(index), adapter.rank)
            for side, tensor in held.items():
                seen.tensors[Spot(server.seat.rank, 0, site.layer, site.name, side, index)] = as_array(tensor)


def look_for_strays(server: Server, batch: Batch, seen: Observation) -> None:
    for index in {
        request.adapter for request in batch.on_rank(server.seat.dp_rank) if request.adapter is not None
    }:
        for position in range(len(server.case.adapters[index].strays)):
            held = pool.holds(server.manager.memory_pool, server.slot_of(index), stray_value(position))
            seen.strays.add((index, position, held))


def read_graph_buffers(server: Server, seen: Observation) -> None:
    buffers = getattr(server.manager.lora_backend, "moe_cg_buffers", None)
    if not buffers:
        raise Absent("this release keeps no graph buffers for MoE LoRA")
    seen.buffers[server.case.model.packing] = {
        name: f"{value.dtype}{list(value.shape)} on {value.device.type}"
        if hasattr(value, "shape")
        else repr(value)
        for name, value in buffers.items()
    }
