"""Updates a served model's base weights as SGLang's weight updater does: restore, load, post-process."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from ....cases.types import ServingCase, Update
from ...bridge import files, models
from ...bridge.features import need

_STAGES = {"restore": "restore_weights_before_loading", "post-process": "process_weights_after_loading"}
Visits = tuple[tuple[str, str, bool, int], ...]


def _loader() -> Any:
    return need("DefaultModelLoader", "sglang.srt.model_loader.loader")


def post_process(model: Any, device: str) -> None:
    if hasattr(_loader(), "postprocess_weights"):
        _loader().postprocess_weights(model, torch.device(device))
    else:
        _loader().load_weights_and_postprocess(model, [], torch.device(device))


@contextlib.contextmanager
def _counting(methods: list[Any], calls: Counter[tuple[str, int]]) -> Iterator[None]:
    def counted(stage: str, stock: Any) -> Any:
        def call(layer: Any) -> Any:
            calls[stage, id(layer)] += 1
            # The count is the evidence. What a scheme would make of a wrapper is beside the point.
            return None if hasattr(layer, "base_layer") else stock(layer)

        return call

    with contextlib.ExitStack() as stack:
        for method in methods:
            for stage, name in _STAGES.items():
                if hasattr(method, name):
                    setattr(method, name, counted(stage, getattr(method, name)))
                    stack.callback(delattr, method, name)
        yield


def update(case: ServingCase, model: Any, step: Update, device: str) -> Visits:
    quantized = {
        name: module for name, module in model.named_modules() if getattr(module, "quant_method", None)
    }
    methods = list({id(module.quant_method): module.quant_method for module in quantized.values()}.values())
    # A packed model's weights are never read, so its update only restores and repacks.
    tensors = models.checkpoint_tensors(case) if case.live else []
    stages, calls = ["post-process"], Counter[tuple[str, int]]()
    with _counting(methods, calls):
        if hasattr(_loader(), "restore_weights_before_loading"):
            stages.append("restore")
            _loader().restore_weights_before_loading(model, torch.device(device))
        for chunk in files.in_chunks(tensors, step):
            model.load_weights([(name, tensor.to(device)) for name, tensor in chunk])
        post_process(model, device)
    return tuple(
        (stage, name, hasattr(module, "base_layer"), calls[stage, id(module)])
        for stage in stages
        for name, module in quantized.items()
        if hasattr(module.quant_method, _STAGES[stage])
    )
