"""Each check compares what a worker saw with the reference. `cases/checks/` says which cases it takes."""

from typing import Any

from . import logprobs, serving
from .alignment import AlignmentCheck
from .architecture import ArchitectureCheck, StartUpCheck
from .base import Check
from .history import HistoryCheck
from .mapping import MappingCheck

CHECKS: dict[str, Check[Any]] = {
    "mapping": MappingCheck(),
    "alignment": AlignmentCheck(),
    "sizing": serving.ServingCheck(serving.compare_buffer_shapes),
    "slicing": serving.ServingCheck(serving.compare_slots),
    "packing": serving.ServingCheck(serving.compare_graph_buffers),
    "moe-kernels": serving.ServingCheck(serving.compare_hooks),
    "layers": serving.ServingCheck(serving.compare_layers),
    "logprobs": serving.ServingCheck(logprobs.compare),
    "history": HistoryCheck(),
    "architecture": ArchitectureCheck(),
    "start-up": StartUpCheck(),
}
