"""Takes one rank of a server through a case's steps."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ...strategies.cases import activations
from ...strategies.cases.observations import Observation, Stop
from ...strategies.cases.types import Batch, Load, Request, ServingCase, Update
from ..bridge import adapters, failures, payloads, updates
from ..bridge.graphs import Graphs, allocate, filled_up
from ..bridge.runtime import Seat
from ..bridge.server import Server
from . import buffers, layers, logprobs, moe_kernels


class Halt(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Run:
    def __init__(self, case: ServingCase, seat: Seat, root: Path, seen: Observation) -> None:
        self.case, self.seat, self.root, self.seen = case, seat, root, seen
        self.step: int | None = None

    def _stop_for(self, error: BaseException, may_refuse: bool) -> Stop:
        stop = failures.stop_for(error, self.root, self.seat.rank, self.step, may_refuse)
        step = None if self.step is None else self.case.steps[self.step]
        return dataclasses.replace(stop, adapter=getattr(step, "adapter", None))

    def _change_adapters(self, server: Server, step: Any) -> dict[str, Any]:
        adapters.load_errors.clear()
        notes: dict[str, Any] = {}
        if not isinstance(step, Load):
            result = server.unload(step.adapter)
        elif self.case.adapters[step.adapter].source in ("tensors", "bucket"):
            result, notes["payloads"] = payloads.load(server, step)
        else:
            result = server.load(step)
        if notes.get("payloads") and not notes["payloads"][1]:
            # Nothing was opened, so the history cannot go on.
            self.seen.states[self.seat.rank, self.step or 0] = server.state(**notes)
            raise Halt(Stop("refused", "the request has no payload for each rank", step=self.step))
        if result.success:
            return notes
        if not getattr(step, "flaw", None):
            if adapters.load_errors:
                raise Halt(self._stop_for(adapters.load_errors[0], may_refuse=isinstance(step, Load)))
            raise Halt(Stop("refused", result.error_message, rank=self.seat.rank, step=self.step))
        return {"refusal": result.error_message}

    def _call_layers(
        self, server: Server, graphs: Graphs, step: int, batch: Batch, seen: Observation
    ) -> None:
        call = moe_kernels.call_hooks if self.case.check == "moe-kernels" else layers.call_each_layer
        call(server, graphs, step, batch, seen)

    def _run_batch(self, server: Server, graphs: Graphs, step: int, batch: Batch) -> None:
        backend = server.manager.lora_backend
        routing_before = getattr(backend, "batch_info", None)
        rows = server.own_rows(batch)
        ids = torch.from_numpy(activations.token_ids(self.case, step)[rows])
        scored = torch.from_numpy(activations.scored_ids(self.case, step)[rows])
        if filled := filled_up(server, batch):
            forward_batch = server.begin(filled, in_graph=True)
        else:
            scores = self.case.check == "logprobs" and rows
            forward_batch = server.begin(batch, ids, scored.to(self.seat.device) if scores else None)
        idle = not (filled or batch).on_rank(self.seat.dp_rank)
        stale = idle and routing_before is not None and backend.batch_info is routing_before
        self.seen.states[self.seat.rank, step] = server.state(stale_routing=stale)
        buffers.look_for_strays(server, batch, self.seen)
        if self.case.check == "logprobs":
            logprobs.score(server, forward_batch, step, batch, self.seen)
        elif self.case.layout.dp > 1:
            graphs.run(batch, "decoder", layers.run_decoder, server, forward_batch, step, batch, self.seen)
        else:
            self._call_layers(server, graphs, step, batch, self.seen)

    def _serve(self, server: Server) -> None:
        case = self.case
        graphs = Graphs(server)
        graphs.capture(lambda step, batch: self._call_layers(server, graphs, step, batch, Observation()))
        if case.layout.dp > 1:
            # A server sends every DP rank a warm-up request.
            server.begin(Batch(tuple(Request(None, 1, rank) for rank in range(case.layout.dp))))
        for self.step, step in enumerate(case.steps):
            if isinstance(step, Batch):
                self._run_batch(server, graphs, self.step, step)
            elif isinstance(step, Update):
                visits = updates.update(case, server.model, step, self.seat.device)
                self.seen.states[self.seat.rank, self.step] = server.state(visits=visits)
            else:
                self.seen.states[self.seat.rank, self.step] = server.state(
                    **self._change_adapters(server, step)
                )

    def __call__(self, folder: Path) -> None:
        adapters.load_errors.clear()
        server = None
        try:
            server = Server(self.case, self.seat, folder)
            if self.case.check == "sizing":
                buffers.read_shapes(server, self.seen)
            elif self.case.check == "slicing":
                buffers.read_slots(server, self.seen)
            else:
                self._serve(server)
            if self.case.check == "packing":
                buffers.read_graph_buffers(server, self.seen)
                plain = replace(self.case, model=replace(self.case.model, packing="none"))
                (folder / "plain").mkdir()
                control = Server(plain, self.seat, folder / "plain")
                allocate(control)
                buffers.read_graph_buffers(control, self.seen)
        except Halt as halt:
            self.seen.stop = halt.stop
        except Exception as error:
            # A failed load at start-up is raised anew, with only its message.
            cause = adapters.load_errors[0] if server is None and adapters.load_errors else error
            loading = any(frame.name == "load_lora_weight_to_buffer" for frame in failures.frames(cause))
            self.seen.stop = self._stop_for(cause, may_refuse=self.step is None or loading)
