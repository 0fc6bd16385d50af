"""The server's arguments for an architecture case: as given, for SGLang to resolve, and as a CPU can run them."""

import json
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....cases import launches
from ....cases.types import ArchitectureCase
from ... import debugger
from ...bridge import runtime, server_flags
from ...bridge.features import Absent, find, need
from ...stand_ins import any_model, cards
from ..engine.processes import Stopped, Stops
from . import files


def _as_given(case: ArchitectureCase, folder: Path, keeps: Callable[[str], object]) -> dict[str, Any]:
    asked = server_flags.in_own_spelling(
        {name: json.loads(value) for name, value in case.flags if keeps(name)}
    )
    at_start_up = [
        {
            "lora_name": files.name_of(case, i),
            "lora_path": files.adapter_folder(case, folder, i),
            "pinned": adapter.pinned,
        }
        for i, adapter in enumerate(case.adapters)
        if adapter.loaded == "at-start-up"
    ]
    if lacking := sorted(asked.keys() - runtime.server_fields()):
        raise Absent(f"this release has no --{lacking[0].replace('_', '-')}", f"ServerArgs.{lacking[0]}")
    return asked | ({"lora_paths": at_start_up} if at_start_up else {})


def _phases_with_graphs(resolved: Any) -> list[str]:
    if config := getattr(resolved, "cuda_graph_config", None):
        return [phase for phase in ("decode", "prefill") if getattr(config, phase).backend != "disabled"]
    switches = {"decode": "disable_cuda_graph", "prefill": "disable_piecewise_cuda_graph"}
    return [phase for phase, switch in switches.items() if not getattr(resolved, switch, True)]


def _builds_the_model(name: str) -> bool:
    """The replicas are all alike, so a start-up needs only one."""
    return name != "dp_size" and (launches.is_tested(name) or name in (*launches.OF_EXPERTS, "quantization"))


def _resolve(case: ArchitectureCase, folder: Path) -> dict[str, Any]:
    model_path = files.write_model(case, folder)
    given = _as_given(case, folder, lambda name: name != "trust_remote_code") | {"model_path": model_path}
    given |= {name: model_path for name, value in given.items() if value == launches.OWN_MODEL}
    with cards.pretending(case.gpu):
        cards.offer_its_formats()
        arguments = need("ServerArgs", "sglang.srt.server_args")(**given)
        if hasattr(arguments, "resolve_once"):
            arguments.resolve_once()
        arguments.check_server_args()
        view = find("resolving_view", "sglang.srt.arg_groups.overrides")
        resolved = view(arguments) if view else arguments
        model = need("ModelConfig", "sglang.srt.configs.model_config").from_server_args(arguments)
    values = {name: server_flags.plain(getattr(resolved, name, None)) for name in runtime.server_fields()}
    return values | {
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "context_length": model.context_len,
        "graphs": _phases_with_graphs(resolved),
    }


def resolved_for_the_card(case: ArchitectureCase, folder: Path, stops: Stops) -> dict[str, Any]:
    """In a process of its own, since resolving sets variables of the environment and fills caches."""
    result = folder / "resolved"
    if not (child := os.fork()):
        try:
            result.write_bytes(pickle.dumps(_resolve(case, folder)))
        except Exception as error:
            stops.record(error, may_be_about_sizes=True)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    if not result.exists():
        raise Stopped
    values: dict[str, Any] = pickle.loads(result.read_bytes())
    return values


def on_a_cpu(case: ArchitectureCase, folder: Path, decided: dict[str, Any]) -> dict[str, Any]:
    # The default store listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    runnable = _as_given(
        case, folder, _builds_the_model if case.kind.allocates_only else launches.RUNNABLE.fullmatch
    )
    groups = launches.flag(case, "attn_dp_size", 1)
    wanted = {
        "model_path": files.write_model(case, folder),
        "device": "cpu",
        "attention_backend": any_model.attention_backend(launches.parsed(case.config)),
        "skip_tokenizer_init": True,
        "random_seed": 0,
        "log_level": debugger.log_level(),
        "watchdog_timeout": 1e6,
        # Left alone, it follows from this machine's memory.
        "mem_fraction_static": 0.8,
        "context_length": launches.CONTEXT,
        "max_total_tokens": 16 * launches.CONTEXT,
        "max_running_requests": 16 * groups,
        "chunked_prefill_size": 2048 * groups,
        "max_mamba_cache_size": 32 * groups,
        "disable_radix_cache": True,
        "disable_overlap_schedule": True,
        "disable_piecewise_cuda_graph": True,
        "disable_prefill_cuda_graph": True,
        "moe_runner_backend": "triton",
    }
    return (
        {name: value for name, value in wanted.items() if name in runtime.server_fields()}
        | runnable
        | decided
    )
