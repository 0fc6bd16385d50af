"""Starts the real engine on a twin, loads the late adapters, and asks each adapter for its logprobs."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ....cases import launches
from ....cases.observations import Call, Observation, Reply
from ....cases.types import ArchitectureCase, Event, Generate, Prompt, TimedLoad, Timing
from ...bridge.features import call, need
from ...stand_ins import any_model, images
from ..engine import client, history, sockets
from ..engine.processes import Stops
from . import arguments, files, inspection


def _table(rows: Any) -> list[tuple[float, ...]]:
    return [tuple(entry[0] for entry in row) for row in rows or () if row]


class _Client:
    def __init__(self, case: ArchitectureCase, folder: Path) -> None:
        self._case, self._folder, self._calls = case, folder, launches.calls(case)
        self._engine = need("Engine", "sglang.srt.entrypoints.engine")(**arguments.on_a_cpu(case, folder, {}))
        # The engine's blocking methods then hand back what they would have waited for.
        self._engine.loop = SimpleNamespace(run_until_complete=lambda awaitable: awaitable)

    def loaded(self) -> frozenset[str]:
        return frozenset()

    async def load(self, step: int, event: TimedLoad, made: Call) -> None:
        case, index, engine = self._case, event.adapter, self._engine
        adapter, name = case.adapters[index], files.name_of(case, index)
        if adapter.loaded == "late":
            loading = engine.load_lora_adapter(
                name, files.adapter_folder(case, self._folder, index), adapter.pinned
            )
        else:
            contents = files.adapter_tensors(case, index), dict(launches.parsed(adapter.config))
            loading = call(engine.load_lora_adapter_from_tensors, name, *contents, pinned=adapter.pinned)
        client.note_result(await loading, made)

    async def generate(self, step: int, event: Generate, made: Call) -> None:
        asker, ids = self._calls[step]
        assert ids
        request = need("GenerateReqInput", "sglang.srt.managers.io_struct")(
            input_ids=ids,
            lora_path=None if asker is None else files.name_of(self._case, asker),
            sampling_params={"temperature": 0, "max_new_tokens": launches.NEW_TOKENS, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=len(ids) - launches.SCORED - 1,
            token_ids_logprob=list(range(launches.text_config(self._case)["vocab_size"])),
        )
        details = (await anext(self._engine.tokenizer_manager.generate_request(request, None)))["meta_info"]
        table = _table(details.get("input_token_ids_logprobs")) + _table(
            details.get("output_token_ids_logprobs")
        )
        outputs = tuple(entry[1] for entry in details.get("output_token_logprobs") or ())
        made.replies = [Reply(0, outputs, table=tuple(table))]


def _events(case: ArchitectureCase) -> tuple[Event, ...]:
    """The requests all start in one instant, so that they share their batches."""
    events: list[Event] = []
    for asker, ids in launches.calls(case):
        at_once = Timing(0) if events and isinstance(events[-1], Generate) else Timing()
        events.append(Generate((Prompt(asker),), after=at_once) if ids else TimedLoad(asker or 0))
    return tuple(events)


def play(case: ArchitectureCase, folder: Path, stops: Stops, seen: Observation) -> None:
    sockets.keep_private(folder)
    files.register_model(launches.parsed(case.config), launches.flag(case, "model_impl"), stops.root)
    images.install(case)
    any_model.install_for(case)
    inspection.watch(case, folder)
    groups = launches.flag(case, "attn_dp_size", 1) * launches.flag(case, "dp_size", 1)
    try:
        history.SteppedPlayer(lambda: _Client(case, folder), groups, folder, stops, seen).play(_events(case))
    finally:
        inspection.collect(folder, seen)
