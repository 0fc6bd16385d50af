"""An empty module in place of Qwen3.5's vision tower, which no case runs or adapts."""

import contextlib
from typing import Any

import torch

from ..bridge.probes import find_module
from .usage import note


class _NoTower(torch.nn.Module):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        note("vision-tower")
        self.deepstack_visual_indexes: list[int] = []


def install() -> None:
    # A case that needs the model meets any failure to import it again, and reports it.
    with contextlib.suppress(Exception):
        find_module("sglang.srt.models.qwen3_vl").Qwen3VLMoeVisionModel = _NoTower
