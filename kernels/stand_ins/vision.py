"""An empty module in place of a vision tower, which no case for the layers runs or adapts."""

import contextlib
from typing import Any
from unittest import mock

import torch

from ..bridge.features import find_module
from .usage import note


class _NoTower(torch.nn.Module):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        note("vision-tower")
        self.deepstack_visual_indexes: list[int] = []


def install(tower: str, undo: contextlib.ExitStack) -> None:
    module, _, name = tower.rpartition(".")
    # A case that needs the model meets any failure to import it again, and reports it.
    with contextlib.suppress(Exception):
        undo.enter_context(mock.patch.object(find_module(module), name, _NoTower))
