"""Each check runs a case on SGLang's real code, and notes what it sees."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...cases.observations import Observation
from ..drivers.engine import histories, host, start_up, twins
from ..place import Place
from . import alignment, imports, mapping, moe_kernels, serving

RUNS: dict[str, Callable[[Any, Place, Observation], None]] = {
    "mapping": mapping.run,
    "alignment": alignment.run,
    "imports": imports.run,
    "sizing": serving.sizing,
    "slicing": serving.slicing,
    "packing": serving.packing,
    "moe-kernels": moe_kernels.run,
    "layers": serving.layers,
    "logprobs": serving.logprobs,
    "history": partial(host.observe, histories.play),
    "architecture": partial(host.observe, twins.play),
    "start-up": partial(host.observe, start_up.play),
}
