"""Each check compares what a worker saw with the reference. `cases/checks/` says which cases it takes."""

from typing import Any

from ...cases.observations import Observation
from ..failures import Outcome
from . import alignment, architecture, history, logprobs, mapping, serving
from .base import Check


def _always_effective(_case: Any, seen: Observation, outcome: Outcome) -> None:
    outcome.effective = not seen.stop


CHECKS: dict[str, Check[Any]] = {
    "mapping": Check(mapping.compare),
    "alignment": Check(alignment.compare),
    "imports": Check(_always_effective),
    "sizing": Check(serving.compare_state, serving.compare_buffer_shapes),
    "slicing": Check(serving.compare_state, serving.compare_slots),
    "packing": Check(serving.compare_state, serving.compare_graph_buffers),
    "moe-kernels": Check(serving.compare_state, serving.compare_hooks),
    "layers": Check(serving.compare_state, serving.compare_layers),
    "logprobs": Check(serving.compare_state, logprobs.compare),
    "history": history.HistoryCheck(history.compare),
    "architecture": architecture.AnyModelCheck(architecture.compare_answers),
    "start-up": architecture.AnyModelCheck(architecture.compare_start_up),
}
