"""Makes each kind of call through `sglang.Engine` and its tokenizer manager."""

import asyncio
import contextlib
import itertools
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ....cases import events, noise
from ....cases.adapter_files import adapter_name
from ....cases.observations import Call
from ....cases.types import Abort, Control, EngineCase, Generate, Load, Unload, Update
from ...bridge import adapters, models
from ...bridge.features import Absent, call, need, parameters
from . import launch, requests

_MESSAGES = "sglang.srt.managers.io_struct"


def _count_ids() -> None:
    """SGLang iterates over sets of adapter ids, and draws the ids of a request's samples."""
    serial = itertools.count()
    uuid.uuid4 = lambda: uuid.uuid5(uuid.NAMESPACE_OID, str(next(serial)))
    registry = need("LoRARef", "sglang.srt.lora.lora_registry")
    vars(__import__(registry.__module__, fromlist=["_"]))["uuid4"] = uuid.uuid4


def note_result(result: Any, made: Call) -> None:
    made.error = None if result.success else str(result.error_message or "")
    if result.success:
        made.reported = frozenset(result.loaded_adapters or ())


class EngineClient:
    def __init__(self, case: EngineCase, folder: Path) -> None:
        self._case, self._folder = case, folder
        _count_ids()
        self._engine = need("Engine", "sglang.srt.entrypoints.engine")(
            **launch.server_arguments(case, folder)
        )
        # The engine's blocking methods then hand back what they would have waited for.
        self._engine.loop = SimpleNamespace(run_until_complete=lambda awaitable: awaitable)
        self._manager = self._engine.tokenizer_manager
        self._requests: dict[int, asyncio.Task[Any] | None] = {}

    def _adapters(self) -> dict[str, Any]:
        return {} if self._case.engine.without_lora else dict(self._manager.lora_registry.get_all_adapters())

    def loaded(self) -> frozenset[str]:
        return frozenset(self._adapters())

    async def generate(self, step: int, event: Generate, made: Call) -> None:
        self._requests[step] = asyncio.current_task()
        ids = {name: reference.lora_id for name, reference in self._adapters().items()}
        request = need("GenerateReqInput", _MESSAGES)(**requests.body(self._case, step, event, ids))
        answers = requests.Answers(event)
        try:
            async with contextlib.aclosing(self._manager.generate_request(request, None)) as stream:
                async for answer in stream:
                    answers.add(answer)
        finally:
            made.replies = answers.replies()

    async def abort(self, step: int, event: Abort, made: Call) -> None:
        if event.back is None and not event.hangs_up:
            self._manager.abort_request(abort_all=True)
            return
        for aborted in events.aborted_steps(self._case, step):
            request, task = self._case.steps[aborted], self._requests[aborted]
            assert task and isinstance(request, Generate)
            if event.hangs_up:
                task.cancel()
                continue
            for name in requests.request_ids(aborted, request):
                self._manager.abort_request(name)

    async def control(self, step: int, event: Control, made: Call) -> None:
        if event.action == "flush":
            result = await self._engine.flush_cache()
            made.error = None if result.success else "the cache is in use"
        elif event.action == "continue":
            await self._manager.continue_generation(need("ContinueGenerationReqInput", _MESSAGES)())
        else:
            mode = event.action.removeprefix("pause-")
            await self._manager.pause_generation(need("PauseGenerationReqInput", _MESSAGES)(mode=mode))

    async def load(self, step: int, event: Load, made: Call) -> None:
        case, name = self._case, adapters.name_for(event)
        adapter, from_tensors = case.adapters[event.adapter], self._engine.load_lora_adapter_from_tensors
        if adapter.source in ("safetensors", "bin"):
            path = launch.adapter_folder(case, self._folder, event.adapter, event.flaw)
            note_result(await self._engine.load_lora_adapter(name, path, adapter.pinned), made)
            return
        if adapter.pinned and "pinned" not in parameters(from_tensors):
            raise Absent(
                "this release's Engine cannot pin an adapter that it sends as tensors",
                "load_lora_adapter_from_tensors(pinned)",
            )
        tensors, config = (
            adapters.tensors_of(case, event.adapter),
            adapters.config_of(case, event.adapter, event.flaw),
        )
        note_result(await call(from_tensors, name, tensors, config, pinned=adapter.pinned), made)

    async def unload(self, step: int, event: Unload, made: Call) -> None:
        note_result(await self._engine.unload_lora_adapter(adapter_name(event.adapter)), made)

    async def update(self, step: int, event: Update, made: Call) -> None:
        engine, newer = (
            self._engine,
            events.with_weights(self._case, events.updates_before(self._case, step) + 1),
        )
        tensors = noise.reordered(models.checkpoint_tensors(newer), event.order)
        edges = [len(tensors) * edge // event.chunks for edge in range(event.chunks + 1)]
        has_sessions, results = hasattr(engine, "begin_weight_update"), []
        if has_sessions:
            results.append(await engine.begin_weight_update())
        for start, end in itertools.pairwise(edges):
            if start < end:
                results.append(await engine.update_weights_from_tensor(tensors[start:end], flush_cache=False))
        if has_sessions:
            results.append(await engine.end_weight_update())
        made.error = next((str(message) for success, message in results if not success), None)
