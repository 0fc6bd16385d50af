"""Captures and replays graphs, as SGLang's graph runners do."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils._pytree import tree_leaves, tree_map_only

from ....cases.types import Batch, Request
from ...bridge.features import Absent, call, first_attribute, need
from ...bridge.files import torch_dtype
from ...stand_ins import graphs as emulation
from ...stand_ins import streams
from .server import ServerRank

_CAPTURE_MODE = (
    "sglang.srt.model_executor.runner_utils.capture_mode",
    "sglang.srt.model_executor.runner",
    "sglang.srt.model_executor.cuda_graph_runner",
)


@contextlib.contextmanager
def capture_mode() -> Iterator[None]:
    """Some releases stay in it after an exception. A server then ends, but a worker goes on to the next case."""
    mode = need("model_capture_mode", *_CAPTURE_MODE)()
    mode.__enter__()
    try:
        yield
    finally:
        mode.__exit__(None, None, None)


def padded(server: ServerRank, batch: Batch) -> Batch | None:
    """The batch of base-model requests that this batch's graph is captured with, if it has a graph."""
    size = server.case.graph_size(batch)
    if size is None:
        return None
    if batch.mode == "prefill":
        # Empty requests test the kernels' empty segments. A graph may size its segments by its tokens.
        if len(batch.requests) > batch.tokens:
            raise Absent("no scheduler gives a prefill graph more requests than tokens")
        # The graph runner leaves a batch with more requests than the backend has room for to run eagerly.
        room = getattr(server.manager.lora_backend, "prefill_cuda_graph_max_bs", None)
        return None if room and len(batch.requests) > room else Batch((Request(None, size),))
    each_rank = (Request(None, batch.requests[0].tokens, rank) for rank in range(server.case.layout.dp))
    return Batch(tuple(request for request in each_rank for _ in range(size)), batch.mode)


def filled_up(server: ServerRank, batch: Batch) -> Batch | None:
    """Under DP attention, the graph runner pads every rank with base-model requests before LoRA is prepared."""
    shape = padded(server, batch)
    if shape is None or server.case.layout.dp == 1:
        return None
    ranks = range(server.case.layout.dp)
    padding = [request for rank in ranks for request in shape.on_rank(rank)[len(batch.on_rank(rank)) :]]
    return replace(batch, requests=(*batch.requests, *padding))


def _allocate_buffers(server: ServerRank) -> None:
    from sglang.srt.lora.layers import FusedMoEWithLoRA

    manager, options = server.manager, server.case.server
    width = next((batch.requests[0].tokens for batch in server.case.batches if batch.mode == "verify"), 1)
    moe = next((module for module in server.model.modules() if isinstance(module, FusedMoEWithLoRA)), None)
    dp = server.case.layout.dp
    if dp > 1 and not hasattr(manager.lora_backend, "init_dp_attention_cuda_graph_batch_info"):
        raise Absent(
            "this release gathers no adapter ids for a graph under DP attention",
            "init_dp_attention_cuda_graph_batch_info",
        )
    if options.graph_batch:
        if moe and options.backend != "triton_v2":
            tokens = (options.graph_batch + options.graph_surplus) * width * dp
            manager.init_cuda_graph_moe_buffers(tokens, options.all_slots, torch_dtype(options.dtype), moe)
        initialize = first_attribute(
            manager, "init_decode_cuda_graph_batch_info", "init_cuda_graph_batch_info"
        )
        initialize(options.graph_batch, width)
    if options.graph_tokens:
        if not getattr(manager.lora_backend, "supports_prefill_cuda_graph", False):
            raise Absent(
                f"this release's {options.backend} backend has no prefill graph",
                "supports_prefill_cuda_graph",
            )
        if moe and not hasattr(manager.lora_backend, "prefill_moe_cg_buffers"):
            raise Absent("this release has no prefill graph for MoE LoRA", "prefill_moe_cg_buffers")
        requests = max(len(batch.requests) for batch in server.case.batches)
        call(
            manager.init_prefill_cuda_graph_batch_info,
            max_num_tokens=options.graph_tokens,
            max_num_requests=requests,
        )


@functools.cache
def _capture_stream(gpu: int) -> Any:
    return torch.cuda.Stream(gpu)


class Graphs:
    """Every graph that a case's batches need. On a CPU, and across ranks, capture and replay are emulated."""

    def __init__(self, server: ServerRank) -> None:
        self._server = server
        self._is_real = server.context.device == "cuda" and server.case.layout.tp == 1
        self._snapshots: dict[Batch, emulation.Snapshot] = {}
        self._captured: dict[object, tuple[Any, list[torch.Tensor], Any]] = {}
        self.capturing = False

    def capture(self, run_layers: Callable[[int, Any], None]) -> None:
        """Captures the graphs before the first batch, and the largest first, as a server does.

        `run_layers` is given a step that needs the graph, and the ForwardBatch that it is captured with.
        """
        server = self._server
        if not (server.case.server.graph_batch or server.case.server.graph_tokens):
            return
        _allocate_buffers(server)
        steps = enumerate(server.case.steps)
        needed = {
            shape: index
            for index, step in steps
            if isinstance(step, Batch) and (shape := padded(server, step))
        }
        self.capturing = True
        for shape in sorted(needed, key=lambda shape: (shape.mode, -shape.tokens)):
            with capture_mode():
                run_layers(needed[shape], server.begin(shape, in_graph=True))
            self._forget_routing()
            self._snapshots[shape] = emulation.snapshot(server.manager.lora_backend, server.model)
        self.capturing = False

    def _forget_routing(self) -> None:
        getattr(self._server.manager, "reset_routing_cache", lambda: None)()

    def rows(self, batch: Batch) -> int:
        """How many rows the layers see."""
        return (padded(self._server, batch) or batch).tokens

    def _record(self, key: object, forward: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        static, warm_up = (tree_map_only(torch.Tensor, torch.clone, inputs) for _ in range(2))
        stream, graph = _capture_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
        # A first call compiles kernels and allocates scratch space for its stream, which cannot be captured.
        self._forget_routing()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            result = forward(*warm_up)
        self._forget_routing()
        with torch.cuda.graph(graph, stream=stream):
            self._captured[key] = (graph, tree_leaves(static), forward(*static))
        return result

    def run(self, batch: Batch, name: object, forward: Callable[..., Any], *inputs: Any) -> Any:
        """`forward(*inputs)`, through the batch's graph if it has one."""
        shape = padded(self._server, batch)
        if shape is None:
            return forward(*inputs)
        if self.capturing:
            # An emulated graph only warms up now. Each of its replays is held to the rules of a capture.
            return self._record((shape, name), forward, inputs) if self._is_real else forward(*inputs)
        if not self._is_real:
            with emulation.replaying(self._snapshots[shape]), capture_mode(), streams.capturing():
                return forward(*inputs)
        graph, static, result = self._captured[shape, name]
        for held, given in zip(static, tree_leaves(inputs), strict=True):
            if isinstance(held, torch.Tensor):
                held.copy_(given)
        graph.replay()
        return result
