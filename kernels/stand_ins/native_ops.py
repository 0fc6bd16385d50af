"""On a GPU, norms, activations, rotary embeddings and routers take SGLang's own torch path.

Their CUDA kernels come from further packages, and are built for a few real widths.
"""

from typing import Any

from ..bridge.features import sglang_modules
from .usage import note

_HOMES = tuple(
    f"sglang.srt.layers.{name}" for name in ("layernorm", "activation", "rotary_embedding", "moe.topk")
)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    note("native-ops")
    return module.forward_native(*args, **kwargs)


def install() -> None:
    for module in sglang_modules():
        for value in vars(module).values() if module.__name__.startswith(_HOMES) else ():
            if (
                isinstance(value, type)
                and value.__module__ == module.__name__
                and hasattr(value, "forward_native")
            ):
                value.forward = _forward  # type: ignore[attr-defined]
