"""What a server is given. It is derived from a case and never saved. The driver runs it, and `export` prints it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..models.family import Config
from ..models.registry import hf_config
from . import events, folders, launches, server_flags
from .adapter_files import adapter_name
from .folders import Folder
from .server_flags import Flags, Variables
from .types import Adapter, ArchitectureCase, EngineCase, Event, Flaw, Generate, Prompt, TimedLoad, Timing

# Names the folder of the hierarchical cache's files, relative to the deployment's own.
CACHE_FOLDER = "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"
# SGLang's word for a request whose keys and values come from nowhere. Nothing is sent there.
_NO_PREFILL_SERVER = "2.2.2.2"


class DeployedAdapter(NamedTuple):
    # As the server is told it.
    name: str
    loaded: Literal["at-start-up", "late", "as-tensors"]
    pinned: bool


@dataclass(frozen=True)
class Deployment:
    config: Config
    flags: Flags
    variables: Variables
    adapters: tuple[DeployedAdapter, ...]
    calls: tuple[Event, ...]
    # By step, the fields of each request in SGLang's native API.
    requests: dict[int, dict[str, Any]]
    # The files are made when they are asked for: the model's after a number of weight updates, and an adapter's.
    model_folder: Callable[[int], Folder]
    adapter_folder: Callable[[int, Flaw | None], Folder]
    # A load first writes its weights to the folder of its name.
    folder_for_each_name: bool = False

    def name_of(self, adapter: int) -> str:
        """A call may name an adapter that is not there."""
        return self.adapters[adapter].name if adapter < len(self.adapters) else adapter_name(adapter)

    def lora_paths(self, path_of: Callable[[int], Path | str]) -> Flags:
        """The flag that loads adapters at start-up, if any is."""
        paths = [
            {"lora_name": adapter.name, "lora_path": str(path_of(index)), "pinned": adapter.pinned}
            for index, adapter in enumerate(self.adapters)
            if adapter.loaded == "at-start-up"
        ]
        return {"lora_paths": paths} if paths else {}


def _deployed(index: int, adapter: Adapter) -> DeployedAdapter:
    later: Literal["late", "as-tensors"] = (
        "late" if adapter.source in ("safetensors", "bin") else "as-tensors"
    )
    return DeployedAdapter(
        adapter_name(index), "at-start-up" if adapter.at_startup else later, adapter.pinned
    )


def _request(case: EngineCase, step: int, call: Generate) -> dict[str, Any]:
    by_prompt: dict[str, list[Any]] = {
        # An abort also hits every id that starts with the one it names.
        "rid": [f"step-{step}-prompt-{position}." for position in range(len(call.prompts))],
        "input_ids": [events.token_ids(case, prompt) for prompt in call.prompts],
        "lora_path": [None if p.adapter is None else adapter_name(p.adapter) for p in call.prompts],
    }
    fields = {
        name: values if len(values) > 1 else values[0] for name, values in by_prompt.items() if any(values)
    }
    # Older releases take one key for a whole batch.
    if (first := call.prompts[0]).cache_key != "none":
        fields["extra_key"] = f"key-{first.key_of}"
    if case.engine.role == "decodes":
        fields["bootstrap_host"] = _NO_PREFILL_SERVER
    sampling = {"temperature": 0, "max_new_tokens": call.new_tokens, "ignore_eos": True, "n": call.samples}
    return fields | {
        "sampling_params": sampling,
        "stream": call.streamed,
        "return_logprob": True,
        "logprob_start_len": 0 if call.scores_prompt else -1,
    }


def _of_history(case: EngineCase) -> Deployment:
    calls, adapters = events.whole_history(case), () if case.engine.without_lora else case.adapters
    cache = {CACHE_FOLDER: "storage"} if case.engine.prefix_cache == "file" else {}
    return Deployment(
        hf_config(case.model, case.server.dtype),
        server_flags.of_history(case),
        {**server_flags.variables_of(case.server), **cache},
        tuple(_deployed(index, adapter) for index, adapter in enumerate(adapters)),
        calls,
        {step: _request(case, step, call) for step, call in enumerate(calls) if isinstance(call, Generate)},
        lambda updates: folders.of_model(events.with_weights(case, updates)),
        lambda index, flaw: folders.of_adapter(case, index, flaw),
        case.engine.folder_for_each_name,
    )


def _of_architecture(case: ArchitectureCase) -> Deployment:
    adapters = tuple(
        DeployedAdapter(adapter_name(index) if one.name is None else one.name, one.loaded, one.pinned)
        for index, one in enumerate(case.adapters)
    )
    calls = launches.update_calls(case)
    requests: dict[int, dict[str, Any]] = {}
    for asker, ids in () if case.kind.allocates_only else launches.calls(case):
        if not ids:
            calls.append(TimedLoad(asker or 0))
            continue
        # The requests all start in one instant, so that they share their batches.
        after = Timing(0) if requests else Timing()
        requests[len(calls)] = {
            "input_ids": ids,
            "lora_path": None if asker is None else adapters[asker].name,
            "sampling_params": {"temperature": 0, "max_new_tokens": launches.NEW_TOKENS, "ignore_eos": True},
            "return_logprob": True,
            "logprob_start_len": len(ids) - launches.SCORED - 1,
            "token_ids_logprob": list(range(launches.text_config(case)["vocab_size"])),
        }
        calls.append(Generate((Prompt(asker, len(ids)),), launches.NEW_TOKENS, after=after))
    return Deployment(
        launches.parsed(case.config),
        server_flags.of_architecture(case),
        dict(case.variables),
        adapters,
        tuple(calls),
        requests,
        lambda updates: folders.of_saved_model(case, updates),
        lambda index, _: folders.of_saved_adapter(case, index),
    )


def of(case: EngineCase | ArchitectureCase) -> Deployment:
    return _of_history(case) if isinstance(case, EngineCase) else _of_architecture(case)
