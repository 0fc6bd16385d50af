"""Plays a history on the real engine, for a described model."""

from pathlib import Path

import torch

from ....cases import deployment, events
from ....cases.observations import Observation
from ....cases.server_flags import Flags
from ....cases.types import EngineCase
from ...bridge import models, runtime
from ...bridge.features import Absent
from ...stand_ins import packing
from . import players
from .processes import Stops


def _defaults_for_the_device(case: EngineCase) -> Flags:
    in_torch = {"attention_backend": "torch_native"}
    if not torch.cuda.is_available():
        if case.server.graph_batch or case.server.graph_tokens:
            raise Absent("an engine's graphs need --device cuda", is_environment=True)
        if case.model.packing == "marlin":
            raise Absent("Marlin's kernels need --device cuda", is_environment=True)
        return in_torch
    engine = case.engine
    if engine.drafts or engine.prefix_cache in ("host", "file") or engine.memory_saver != "off":
        raise Absent(
            "speculation, the cache's tiers and the memory saver run on a CPU only", is_environment=True
        )
    return {} if events.attends_in_triton(case) else in_torch


def play(case: EngineCase, folder: Path, stops: Stops, seen: Observation) -> None:
    defaults = _defaults_for_the_device(case)
    if not case.engine.without_lora:
        runtime.require_backend(case.server.backend)
    models.module_of(case.model)
    player = players.HttpPlayer if case.engine.http_workers else players.SteppedPlayer
    with packing.building(case.model.packing):
        player(deployment.of(case), defaults, folder, stops, seen).play()
