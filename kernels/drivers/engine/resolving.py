"""Has SGLang resolve and validate an architecture case's flags, as it would on the case's card."""

import os
import pickle
from pathlib import Path
from typing import Any

from ....cases import deployment, launches, server_flags
from ....cases.types import ArchitectureCase
from ...bridge import runtime
from ...bridge.features import find, need
from ...bridge.parser import plain
from ...stand_ins import cards
from . import start
from .processes import Stopped, Stops


def _phases_with_graphs(resolved: Any) -> list[str]:
    if config := getattr(resolved, "cuda_graph_config", None):
        return [phase for phase in ("decode", "prefill") if getattr(config, phase).backend != "disabled"]
    switches = {"decode": "disable_cuda_graph", "prefill": "disable_piecewise_cuda_graph"}
    return [phase for phase, switch in switches.items() if not getattr(resolved, switch, True)]


def _resolve(case: ArchitectureCase, folder: Path) -> dict[str, Any]:
    flags = {
        name: value for name, value in server_flags.as_saved(case).items() if name != "trust_remote_code"
    }
    given = runtime.required(runtime.spelled(flags)) | start.paths(deployment.of(case), folder)
    given |= {name: given["model_path"] for name, value in given.items() if value == launches.OWN_MODEL}
    with cards.pretending(case.gpu):
        cards.offer_its_formats()
        arguments = need("ServerArgs", "sglang.srt.server_args")(**given)
        if hasattr(arguments, "resolve_once"):
            arguments.resolve_once()
        arguments.check_server_args()
        view = find("resolving_view", "sglang.srt.arg_groups.overrides")
        resolved = view(arguments) if view else arguments
        model = need("ModelConfig", "sglang.srt.configs.model_config").from_server_args(arguments)
    values = {name: plain(getattr(resolved, name, None)) for name in runtime.server_fields()}
    return values | {
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "context_length": model.context_len,
        "graphs": _phases_with_graphs(resolved),
    }


def resolved_for_the_card(case: ArchitectureCase, folder: Path, stops: Stops) -> dict[str, Any]:
    """Resolves in a process of its own, since that sets variables of the environment and fills caches."""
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
