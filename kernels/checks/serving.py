"""Takes one rank of a server through a case's steps."""

from pathlib import Path
from typing import Any

import torch

from ...strategies.cases import activations
from ...strategies.cases.observations import Observation, Stop
from ...strategies.cases.types import Batch, Load, Request, ServingCase
from ..bridge import adapters, failures
from ..bridge.graphs import Graphs
from ..bridge.runtime import Seat
from ..bridge.server import Server
from . import buffers, layers, moe_kernels


class Halt(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Run:
    def __init__(self, case: ServingCase, seat: Seat, root: Path, seen: Observation) -> None:
        self.case, self.seat, self.root, self.seen = case, seat, root, seen
        self.step: int | None = None

    def _stop_for(self, error: BaseException, may_refuse: bool) -> Stop:
        return failures.stop_for(error, self.root, self.seat.rank, self.step, may_refuse)

    def _change_adapters(self, server: Server, step: Any) -> dict[str, Any]:
        adapters.load_errors.clear()
        result = server.load(step) if isinstance(step, Load) else server.unload(step.adapter)
        if result.success:
            return {}
        if not getattr(step, "flaw", None):
            if adapters.load_errors:
                raise Halt(self._stop_for(adapters.load_errors[0], may_refuse=isinstance(step, Load)))
            raise Halt(Stop("refused", result.error_message, rank=self.seat.rank, step=self.step))
        return {"refusal": result.error_message}

    def _run_batch(self, server: Server, graphs: Graphs, step: int, batch: Batch) -> None:
        backend = server.manager.lora_backend
        routing_before = getattr(backend, "batch_info", None)
        ids = torch.from_numpy(activations.token_ids(self.case, step)[server.own_rows(batch)])
        forward_batch = server.begin(batch, ids)
        idle = not batch.on_rank(self.seat.dp_rank)
        stale = idle and routing_before is not None and backend.batch_info is routing_before
        self.seen.states[self.seat.rank, step] = server.state(stale_routing=stale)
        if self.case.check == "moe-kernels":
            moe_kernels.call_hooks(server, graphs, step, batch, self.seen)
        elif self.case.layout.dp > 1:
            layers.run_decoder(server, forward_batch, step, batch, self.seen)
        else:
            layers.call_each_layer(server, graphs, step, batch, self.seen)

    def _serve(self, server: Server) -> None:
        case = self.case
        graphs = Graphs(server)
        if case.layout.dp > 1:
            # A server sends every DP rank a warm-up request.
            server.begin(Batch(tuple(Request(None, 1, rank) for rank in range(case.layout.dp))))
        for self.step, step in enumerate(case.steps):
            if isinstance(step, Batch):
                self._run_batch(server, graphs, self.step, step)
            else:
                self.seen.states[self.seat.rank, self.step] = server.state(**self._change_adapters(server, step))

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
        except Halt as halt:
            self.seen.stop = halt.stop
        except Exception as error:
            # A failed load at start-up is raised anew, with only its message.
            cause = adapters.load_errors[0] if server is None and adapters.load_errors else error
            loading = any(frame.name == "load_lora_weight_to_buffer" for frame in failures.frames(cause))
            self.seen.stop = self._stop_for(cause, may_refuse=self.step is None or loading)
