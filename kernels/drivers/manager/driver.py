"""The `manager` driver: a real model behind a real LoRAManager, with a stand-in for the scheduler."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ....cases import activations
from ....cases.adapter_files import stray_value
from ....cases.observations import Locus, Observation, Stop
from ....cases.types import Batch, Load, Request, Unload, Update
from ....models.sites import Site
from ...bridge import failures, load_errors
from ...bridge.features import Absent
from .. import moe_hooks
from ..interface import Driver, HookCall, OnBatch
from . import layers, logprobs, payloads, pool, updates
from .graphs import Graphs, filled_up
from .server import ServerRank


class _Declined(Exception):
    """SGLang answered a sound load or unload with a message, and no exception lay behind it."""


class _FailedChange(Exception):
    """SGLang answered a sound load or unload with the message of an exception that it had caught."""


class ManagerDriver(Driver):
    _server: ServerRank
    _graphs: Graphs
    # The ForwardBatch of the batch that is being served.
    _forward_batch: Any
    _started = False
    _takes_requests = False
    _step: int | None = None

    def start(self) -> None:
        load_errors.kept.clear()
        self._server = ServerRank(self.case, self.context, self.folder)
        self._graphs, self._started = Graphs(self._server), True

    def stop_for(self, error: Exception, root: Path) -> Stop:
        rank, step = self.context.rank, None if self._step is None else self.case.steps[self._step]
        if isinstance(error, _Declined):
            return Stop("refused", str(error), rank=rank, step=self._step, locus=Locus(aspect="declined"))
        # A failed load at start-up is raised anew, with only its message.
        was_caught = isinstance(error, _FailedChange) or (not self._started and load_errors.kept)
        cause = load_errors.kept[0] if was_caught else error
        # An exception that reaches the scheduler's loop kills the server, however well it is worded.
        answered = isinstance(step, Update) or (isinstance(step, Load) and isinstance(error, _FailedChange))
        may_refuse = answered or not self._takes_requests
        # The same loader has taken such weights before LoRA wrapped the model.
        stop = failures.stop_for(cause, root, rank, self._step, may_refuse, not isinstance(step, Update))
        return dataclasses.replace(stop, adapter=getattr(step, "adapter", None))

    def _note_state(self, step: int, **notes: Any) -> None:
        self.seen.states[self.context.rank, step] = self._server.state(**notes)

    def _change_adapters(self, step: int, change: Load | Unload) -> None:
        load_errors.kept.clear()
        opened = None
        if isinstance(change, Unload):
            result = self._server.unload(change.adapter)
        elif self.case.adapters[change.adapter].source in ("tensors", "bucket"):
            result, opened = payloads.load(self._server, change)
        else:
            result = self._server.load(change)
        if opened and not opened[1]:
            # Nothing was opened, so the history cannot go on.
            self._note_state(step, payloads=opened)
            raise _Declined("the request has no payload for each rank")
        if result.success:
            self._note_state(step, payloads=opened)
        elif isinstance(change, Load) and change.flaw:
            self._note_state(step, refusal=result.error_message)
        else:
            raise (_FailedChange if load_errors.kept else _Declined)(result.error_message)

    def _look_for_strays(self, batch: Batch) -> None:
        asked = {request.adapter for request in batch.on_rank(self.context.dp_rank)}
        for index, adapter in enumerate(self.case.adapters):
            for position in range(len(adapter.strays)) if index in asked else ():
                held = pool.holds(self._pool, self._server.slot_of(index), stray_value(position))
                self.seen.strays.add((index, position, held))

    def _begin(self, step: int, batch: Batch) -> None:
        server, backend = self._server, self._server.manager.lora_backend
        routing_before = getattr(backend, "batch_info", None)
        if filled := filled_up(server, batch):
            self._forward_batch = server.begin(filled, in_graph=True)
        else:
            rows, scored = server.own_rows(batch), None
            if rows and (scored_ids := self.case.kind.scored_ids(self.case, step)) is not None:
                scored = torch.from_numpy(scored_ids[rows]).to(self.context.device)
            ids = torch.from_numpy(activations.token_ids(self.case, step)[rows])
            if before := self.case.server.tokens_before:
                longer = replace(batch, requests=(Request(None, before), *batch.requests))
                self._forward_batch = server.begin(longer, torch.cat([ids.new_zeros(before), ids]))
            else:
                self._forward_batch = server.begin(batch, ids, scored)
        idle = not (filled or batch).on_rank(self.context.dp_rank)
        self._note_state(
            step, stale_routing=idle and routing_before is not None and backend.batch_info is routing_before
        )
        self._look_for_strays(batch)

    def serve(self, on_batch: OnBatch) -> None:
        case, server = self.case, self._server

        def capture(step: int, forward_batch: Any) -> None:
            self._forward_batch = forward_batch
            on_batch(step, Observation())

        self._graphs.capture(capture)
        if case.layout.dp > 1:
            # A server sends every DP rank a warm-up request.
            server.begin(Batch(tuple(Request(None, 1, rank) for rank in range(case.layout.dp))))
        self._takes_requests = True
        for index, step in enumerate(case.steps):
            self._step = index
            if isinstance(step, Batch):
                self._begin(index, step)
                on_batch(index, self.seen)
            elif isinstance(step, Update):
                self._note_state(index, visits=updates.update(case, server.model, step, self.context.device))
            else:
                self._change_adapters(index, step)

    @property
    def _pool(self) -> Any:
        return self._server.manager.memory_pool

    def buffer_shapes(self, site: Site) -> dict[str, tuple[int, ...]]:
        """The room for "A" and "B", as far as there is any: [slots, experts if any, rows, columns], parts stacked."""
        return {side: tuple(tensor.shape) for side, tensor in pool.buffers(self._pool, site).items()}

    def slot_weights(self, adapter: int, sites: tuple[Site, ...]) -> dict[Site, dict[str, torch.Tensor]]:
        """The adapter's "A" and "B" at its own rank, parts stacked. An expert's B comes times the scale."""
        # As the adapter's first request would.
        self._takes_requests = True
        self._server.manager.fetch_new_loras({self._server.lora_id(adapter)})
        slot, rank = self._server.slot_of(adapter), self.case.adapters[adapter].rank
        return {site: pool.held_weights(self._pool, site, slot, rank) for site in sites}

    def graph_buffers(self) -> dict[str, str]:
        """After `serve`: a description of each buffer that graphs use for the experts."""
        buffers = getattr(self._server.manager.lora_backend, "moe_cg_buffers", None)
        if not buffers:
            raise Absent("this release keeps no graph buffers for MoE LoRA", "moe_cg_buffers")
        return {
            name: f"{value.dtype}{list(value.shape)} on {value.device.type}"
            if isinstance(value, torch.Tensor)
            else repr(value)
            for name, value in buffers.items()
        }

    def rows(self, step: int) -> int:
        return self._graphs.rows(activations.batch_at(self.case, step))

    def call_hooks(self, step: int, given: HookCall) -> list[torch.Tensor]:
        first = given.sites[0]
        add_updates = functools.partial(
            moe_hooks.add_updates,
            self.case.model,
            given.sites,
            lambda: self._server.modules.at(first)._get_lora_info(),
        )
        tensors = (given.inputs, given.outputs, given.routing_weights, given.experts)
        return list(self._graphs.run(activations.batch_at(self.case, step), first, add_updates, *tensors))

    def feed_layers(self, step: int, sites: tuple[Site, ...], seen: Observation) -> None:
        if self.case.layout.dp == 1:
            layers.call_each(self._server, self._graphs, step, sites, seen)
        else:
            run = functools.partial(layers.run_decoder, self._server, self._forward_batch, step, sites, seen)
            self._graphs.run(activations.batch_at(self.case, step), "decoder", run)

    def score(self, step: int, seen: Observation) -> None:
        logprobs.score(self._server, self._forward_batch, step, activations.batch_at(self.case, step), seen)
