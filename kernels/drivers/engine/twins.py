"""Serves a twin of any architecture on the real engine, on a CPU."""

import dataclasses
from pathlib import Path
from typing import Any

from ....cases import deployment, launches
from ....cases.observations import Observation
from ....cases.server_flags import Flags
from ....cases.types import ArchitectureCase
from ....models.family import Config
from ...bridge import models, runtime
from ...bridge.features import around, need
from ...stand_ins import any_model, cpu, images
from . import inspection, players
from .processes import Stops


def defaults_for(config: Config) -> Flags:
    return {
        "attention_backend": any_model.attention_backend(config),
        "moe_runner_backend": "triton",
        "disable_prefill_cuda_graph": True,
        # Left alone, it follows from this machine's memory.
        "mem_fraction_static": 0.8,
    }


def _leave_whole_towers_unwritten() -> None:
    """Some models build a tower at its published size, whatever the config says. No twin's own matrix is so large."""

    @around(need("ModelRunner", "sglang.srt.model_executor.model_runner"), "load_model")
    def load_model(stock: Any, runner: Any) -> None:
        with cpu.lazy_memory(wanted=True, least_bytes=1 << 21):
            stock(runner)


def play(case: ArchitectureCase, folder: Path, stops: Stops, seen: Observation) -> None:
    deployed = deployment.of(case)
    if not runtime.can_pin_tensors():
        # That is all that a client of such a release can ask for.
        adapters = (a._replace(pinned=a.pinned and a.loaded != "as-tensors") for a in deployed.adapters)
        deployed = dataclasses.replace(deployed, adapters=tuple(adapters))
    models.register(deployed.config, launches.flag(case, "model_impl"), stops.root)
    images.install(case)
    any_model.install_for(case)
    _leave_whole_towers_unwritten()
    inspection.watch(case, folder)
    try:
        players.SteppedPlayer(deployed, defaults_for(deployed.config), folder, stops, seen).play()
    finally:
        inspection.collect(folder, seen)
