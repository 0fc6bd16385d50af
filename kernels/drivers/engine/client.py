"""Makes each kind of call through `sglang.Engine` and its tokenizer manager."""

import asyncio
import contextlib
import copy
import itertools
import json
import uuid
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ....cases import events, folders
from ....cases.deployment import Deployment
from ....cases.observations import Call
from ....cases.server_flags import Flags
from ....cases.types import Abort, Control, Generate, Load, Memory, TimedUpdate, Unload, Update
from ...bridge import files, runtime
from ...bridge.features import call, need
from . import start
from .answers import Answers

_MESSAGES = "sglang.srt.managers.io_struct"


def _count_ids() -> None:
    """SGLang iterates over sets of adapter ids, and draws the ids of a request's samples."""
    serial = itertools.count()
    uuid.uuid4 = lambda: uuid.uuid5(uuid.NAMESPACE_OID, str(next(serial)))
    registry = need("LoRARef", "sglang.srt.lora.lora_registry")
    vars(__import__(registry.__module__, fromlist=["_"]))["uuid4"] = uuid.uuid4


def _note_result(result: Any, made: Call) -> None:
    made.error = None if result.success else str(result.error_message or "")
    if result.success:
        made.reported = frozenset(result.loaded_adapters or ())


class EngineClient:
    def __init__(self, deployment: Deployment, defaults: Flags, folder: Path) -> None:
        self._deployment, self._folder = deployment, folder
        _count_ids()
        self._engine = runtime.engine_class()(**start.arguments(deployment, defaults, folder))
        # The engine's blocking methods then hand back what they would have waited for.
        self._engine.loop = SimpleNamespace(run_until_complete=lambda awaitable: awaitable)
        self._manager = self._engine.tokenizer_manager
        self._requests: dict[int, asyncio.Task[Any] | None] = {}
        # Once the session is open: its id, and that of the last turn that was answered.
        self._session: dict[str, str] = {}

    def _adapters(self) -> dict[str, Any]:
        return dict(self._manager.lora_registry.get_all_adapters()) if self._deployment.adapters else {}

    def loaded(self) -> frozenset[str]:
        return frozenset(self._adapters())

    async def _next_turn(self) -> dict[str, str]:
        if not self._session:
            streaming = bool(self._deployment.flags.get("enable_streaming_session"))
            opening = call(self._engine.open_session, capacity_of_str_len=1 << 10, streaming=streaming)
            self._session["id"] = await opening
        return dict(self._session)

    async def generate(self, step: int, event: Generate, made: Call) -> None:
        self._requests[step] = asyncio.current_task()
        fields, first = copy.deepcopy(self._deployment.requests[step]), event.prompts[0]
        if first.cache_key == "id" and (
            owner := self._adapters().get(self._deployment.name_of(first.key_of))
        ):
            fields["extra_key"] = owner.lora_id
        if event.in_session:
            fields["session_params"] = await self._next_turn()
        request, answers = need("GenerateReqInput", _MESSAGES)(**fields), Answers(event)
        try:
            async with contextlib.aclosing(self._manager.generate_request(request, None)) as stream:
                async for answer in stream:
                    answers.add(answer)
        finally:
            made.replies = answers.replies()
        if event.in_session and made.is_answered:
            self._session["rid"] = fields["rid"]

    async def abort(self, step: int, event: Abort, made: Call) -> None:
        if event.back is None and not event.hangs_up:
            self._manager.abort_request(abort_all=True)
            return
        for aborted in events.aborted_among(self._deployment.calls, step):
            task, ids = self._requests[aborted], self._deployment.requests[aborted]["rid"]
            assert task
            if event.hangs_up:
                task.cancel()
                continue
            for request_id in [ids] if isinstance(ids, str) else ids:
                self._manager.abort_request(request_id)

    async def control(self, step: int, event: Control, made: Call) -> None:
        if event.action == "flush":
            result = await self._engine.flush_cache()
            made.error = None if result.success else "the cache is in use"
        elif event.action == "continue":
            await self._manager.continue_generation(need("ContinueGenerationReqInput", _MESSAGES)())
        else:
            mode = event.action.removeprefix("pause-")
            await self._manager.pause_generation(need("PauseGenerationReqInput", _MESSAGES)(mode=mode))

    async def memory(self, step: int, event: Memory, made: Call) -> None:
        await getattr(self._engine, f"{event.action}_memory_occupation")(list(event.tags) or None)

    async def load(self, step: int, event: Load, made: Call) -> None:
        deployment, engine = self._deployment, self._engine
        name, adapter = deployment.name_of(events.name_index(event)), deployment.adapters[event.adapter]
        if adapter.loaded != "as-tensors":
            path = start.path_for(deployment, self._folder, event)
            _note_result(await engine.load_lora_adapter(name, path, adapter.pinned), made)
            return
        if adapter.pinned:
            runtime.require_pinned_tensors()
        folder = deployment.adapter_folder(event.adapter, event.flaw)
        contents = files.in_torch(folder.own_weights), json.loads(folder.texts[folders.ADAPTER_CONFIG])
        loading = call(engine.load_lora_adapter_from_tensors, name, *contents, pinned=adapter.pinned)
        _note_result(await loading, made)

    async def unload(self, step: int, event: Unload, made: Call) -> None:
        _note_result(await self._engine.unload_lora_adapter(self._deployment.name_of(event.adapter)), made)

    async def update(self, step: int, event: TimedUpdate, made: Call) -> None:
        engine, deployment = self._engine, self._deployment
        updates = sum(isinstance(one, Update) for one in deployment.calls[: step + 1])
        if event.from_disk:
            files.write(deployment.model_folder(updates), path := self._folder / "update")
            request = need("UpdateWeightFromDiskReqInput", _MESSAGES)(model_path=str(path), flush_cache=False)
            success, message, _ = await self._manager.update_weights_from_disk(request, None)
            made.error = None if success else str(message)
            return
        newer = files.in_torch(deployment.model_folder(updates).own_weights)
        has_sessions, results = hasattr(engine, "begin_weight_update"), []
        if has_sessions:
            results.append(await engine.begin_weight_update())
        for chunk in files.in_chunks(list(newer.items()), event):
            results.append(await engine.update_weights_from_tensor(chunk, flush_cache=False))
        if has_sessions:
            results.append(await engine.end_weight_update())
        made.error = next((str(message) for success, message in results if not success), None)
