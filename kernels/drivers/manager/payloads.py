"""Loads an adapter from tensors, through Engine, the tokenizer manager and the TP worker.

Rank 0 also plays the engine's process. Only the transport to the ranks is ours.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import reductions

from ....cases import folders
from ....cases.adapter_files import adapter_name
from ....cases.events import name_index
from ....cases.types import Load
from ...bridge import files, runtime
from ...bridge.features import UTILS, Absent, call, need
from ...stand_ins.stubs import without_init
from ...stand_ins.usage import note
from .server import ServerRank

Opened = tuple[int, tuple[int, ...]]


def _serializer() -> Any:
    return need("MultiprocessingSerializer", *UTILS)


def _payloads(request: Any) -> list[Any]:
    return list(getattr(request, "serialized_named_tensors", None) or [request.serialized_tensors])


def _takes_a_list() -> bool:
    request = need("LoadLoRAAdapterFromTensorsReqInput", "sglang.srt.managers.io_struct")
    return "serialized_named_tensors" in request.__annotations__


class _Transport:
    def __init__(self, server: ServerRank, load: Load) -> None:
        self._server, self._load = server, load
        self.opened: Opened | None = None
        # A sender holds its tensors until every rank has answered.
        self.sent: list[torch.Tensor] = []

    def share(self, message: Any) -> Any:
        box = [message]
        if self._server.case.layout.tp > 1:
            dist.broadcast_object_list(box, src=0, group=runtime.group("tp").cpu_group)
        return box[0]

    @contextlib.contextmanager
    def _noting_opened(self, payloads: list[Any]) -> Iterator[None]:
        serializer, opened = _serializer(), list[int]()
        stock, reducers = serializer.deserialize, ForkingPickler._extra_reducers  # type: ignore[attr-defined]
        engines_reducers = dict(reducers)

        def deserialize(data: Any) -> Any:
            opened.extend(position for position, payload in enumerate(payloads) if payload is data)
            return stock(data)

        serializer.deserialize = staticmethod(deserialize)
        try:
            yield
        finally:
            serializer.deserialize = staticmethod(stock)
            self.opened = (len(payloads), tuple(opened))
            # A TP worker changes how its process pickles tensors. The engine's process is not touched by that.
            reducers.update(engines_reducers)

    def deliver(self, request: Any) -> list[Any]:
        """Every rank's answer."""
        server, tp = self._server, self._server.case.layout.tp
        if len(_payloads(request)) != tp and (_takes_a_list() or tp > 1):
            # Opening a payload twice, or one that is not there, would only hide that it got this far.
            self.opened = (len(_payloads(request)), ())
            raise Undeliverable
        rank = server.context.rank
        runner = without_init(
            need("ModelRunner", "sglang.srt.model_executor.model_runner"),
            lora_manager=server.manager,
            tp_rank=rank,
        )
        worker = without_init(
            need("TpModelWorker", "sglang.srt.managers.tp_worker"),
            _model_runner=runner,
            tp_rank=rank,
            ps=SimpleNamespace(tp_rank=rank, tp_size=tp, pp_rank=0),
        )
        server.register(self._load.adapter, request.to_ref())
        with self._noting_opened(_payloads(request)):
            results = [worker.load_lora_adapter_from_tensors(request)] * tp
        if tp > 1:
            dist.all_gather_object(results, results[0], group=runtime.group("tp").cpu_group)
        return results

    async def send(self, request: Any) -> list[Any]:
        return self.deliver(self.share(request))


class Undeliverable(Exception):
    """The request passed SGLang's checks without one payload for each rank."""


def _keep_openable(tensors: Iterable[torch.Tensor], kept: list[torch.Tensor]) -> None:
    """CUDA cannot open a handle in the process that made it. Rank 0 is that process, so it gets the memory itself."""
    for tensor in tensors:
        kept.append(tensor)
        if tensor.is_cuda:
            storage = tensor.untyped_storage()
            _, handle, _, offset, *_ = storage._share_cuda_()
            reductions.shared_cache[handle, offset] = reductions.StorageWeakRef(storage)


def _sent_tensors(
    server: ServerRank, load: Load, folder: folders.Folder, kept: list[torch.Tensor]
) -> tuple[Any, str | None]:
    tensors = {key: one.to(server.context.device) for key, one in files.in_torch(folder.own_weights).items()}
    if server.case.adapters[load.adapter].source == "tensors" and load.flaw != "payload-count":
        _keep_openable(tensors.values(), kept)
        return tensors, None
    # With buckets the caller serializes, so only here can it get the count wrong.
    bucket = need("FlattenedTensorBucket", "sglang.srt.weight_sync.tensor_bucket")(
        named_tensors=list(tensors.items())
    )
    flat = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
    _keep_openable([flat["flattened_tensor"]], kept)
    count = server.case.layout.tp + (load.flaw == "payload-count")
    payloads = [_serializer().serialize(flat, output_str=True) for _ in range(count)]
    return payloads if _takes_a_list() else payloads[0], "flattened_bucket"


def _ask_engine(server: ServerRank, load: Load, transport: _Transport, arguments: Any) -> Any:
    manager = without_init(
        need("TokenizerManager", "sglang.srt.managers.tokenizer_manager"),
        server_args=arguments,
        auto_create_handle_loop=lambda: None,
        update_lora_adapter_communicator=transport.send,
        lora_update_lock=asyncio.Lock(),
        lora_registry=need("LoRARegistry", "sglang.srt.lora.lora_registry")(),
        lora_ref_cache={},
        pending_lora_unloads={},
    )
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        engine = without_init(runtime.engine_class(), server_args=arguments, loop=loop)
        engine.tokenizer_manager = manager
        folder = folders.of_adapter(server.case, load.adapter, load.flaw)
        tensors, load_format = _sent_tensors(server, load, folder, transport.sent)
        name, config = adapter_name(name_index(load)), json.loads(folder.texts[folders.ADAPTER_CONFIG])
        pinned = server.case.adapters[load.adapter].pinned
        try:
            method = engine.load_lora_adapter_from_tensors
            return call(method, name, tensors, config, load_format=load_format, pinned=pinned)
        except AssertionError as error:
            # Older releases decline a layout with an assertion.
            if transport.opened or "dp_size" not in str(error):
                raise
            return SimpleNamespace(success=False, error_message=str(error))


def _require_features(server: ServerRank, load: Load) -> None:
    if server.case.adapters[load.adapter].pinned:
        runtime.require_pinned_tensors()
    if load.flaw == "payload-count" and not _takes_a_list():
        raise Absent("this release takes a single payload", "serialized_named_tensors")


def load(server: ServerRank, load: Load) -> tuple[Any, Opened | None]:
    note("transport")
    _require_features(server, load)
    transport = _Transport(server, load)
    replicas = runtime.with_replicas(server.case, server.context, server.arguments)
    try:
        if server.context.rank == 0:
            with (
                replicas if load.flaw == "replicas" else contextlib.nullcontext(server.arguments) as arguments
            ):
                result = _ask_engine(server, load, transport, arguments)
            transport.share(result)
        else:
            while not hasattr(result := transport.share(None), "success"):
                transport.deliver(result)
    except Undeliverable:
        result = SimpleNamespace(success=True)
    return result, transport.opened
