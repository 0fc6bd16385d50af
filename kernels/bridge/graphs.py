"""Sets LoRA up for captured graphs, as SGLang's graph runners do."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...strategies.cases.types import Batch, Request
from ..stand_ins import cpu
from ..stand_ins import graphs as emulation
from .models import torch_dtype
from .probes import Absent, call, find, first_attribute
from .server import Server

_CAPTURE_MODE = (
    "sglang.srt.model_executor.runner_utils.capture_mode",
    "sglang.srt.model_executor.runner",
    "sglang.srt.model_executor.cuda_graph_runner",
)


def capture_mode() -> Any:
    return find("model_capture_mode", *_CAPTURE_MODE)()


def padded(server: Server, batch: Batch) -> Batch | None:
    """The batch of base-model requests that this batch's graph is captured with, if it has a graph."""
    size = server.case.graph_size(batch)
    if size is None:
        return None
    if batch.mode == "prefill":
        return Batch((Request(None, size),))
    return Batch((Request(None, batch.requests[0].tokens),) * size, batch.mode)


def allocate(server: Server) -> None:
    options = server.case.server
    if options.graph_batch or options.graph_tokens:
        # Older releases name the device outright.
        with cpu.pretend_cuda() if server.seat.device == "cpu" else contextlib.nullcontext():
            _allocate(server)


def _allocate(server: Server) -> None:
    from sglang.srt.lora.layers import FusedMoEWithLoRA

    manager, options = server.manager, server.case.server
    width = next((batch.requests[0].tokens for batch in server.case.batches if batch.mode == "verify"), 1)
    moe = next((module for module in server.model.modules() if isinstance(module, FusedMoEWithLoRA)), None)
    if options.graph_batch:
        if moe and options.backend != "triton_v2":
            manager.init_cuda_graph_moe_buffers(options.graph_batch * width, options.all_slots, torch_dtype(options.dtype), moe)
        initialize = first_attribute(manager, "init_decode_cuda_graph_batch_info", "init_cuda_graph_batch_info")
        initialize(options.graph_batch, width)
    if options.graph_tokens:
        if not getattr(manager.lora_backend, "supports_prefill_cuda_graph", False):
            raise Absent(f"this release's {options.backend} backend has no prefill graph")
        if moe and not hasattr(manager.lora_backend, "prefill_moe_cg_buffers"):
            raise Absent("this release has no prefill graph for MoE LoRA")
        requests = max(len(batch.requests) for batch in server.case.batches)
        call(manager.init_prefill_cuda_graph_batch_info, max_num_tokens=options.graph_tokens, max_num_requests=requests)


class Graphs:
    """Every graph that a case's batches need, captured before the first of them."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._captured: dict[Batch, emulation.Snapshot] = {}
        allocate(server)
        shapes = {shape for batch in server.case.batches if (shape := padded(server, batch))}
        for shape in sorted(shapes, key=lambda shape: (shape.mode, -shape.tokens)):
            with capture_mode():
                server.begin(shape)
            self._captured[shape] = emulation.snapshot(server.manager.lora_backend)

    @contextlib.contextmanager
    def running(self, batch: Batch) -> Iterator[int]:
        """Yields the number of rows that the layers see."""
        shape = padded(self._server, batch)
        if shape is None:
            yield batch.tokens
        else:
            with emulation.replaying(self._captured[shape]), capture_mode():
                yield shape.tokens
