"""Each check runs a case on SGLang's real code, and notes what it sees."""

from collections.abc import Callable
from typing import Any

from ...cases.observations import Observation
from ..drivers import registry
from ..place import Place
from . import alignment, layers, logprobs, mapping, moe_kernels, packing, sizing, slicing

RUNS: dict[str, Callable[[Any, Place, Observation], None]] = {
    "mapping": mapping.run,
    "alignment": alignment.run,
    "sizing": sizing.run,
    "slicing": slicing.run,
    "packing": packing.run,
    "moe-kernels": moe_kernels.run,
    "layers": layers.run,
    "logprobs": logprobs.run,
    "history": registry.drive_history,
    "architecture": registry.drive_twin,
    "start-up": registry.drive_start_up,
}
