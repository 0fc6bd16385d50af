"""Builds SGLang's own model class for a case, and loads the case's weights into it."""

import contextlib
import functools
import importlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ...cases import folders
from ...cases.types import Dtype, Model, ServingCase
from ...models import served
from ...models.family import Config, InSglang
from ...models.registry import family_of, hf_config
from ..stand_ins import packing
from ..stand_ins.usage import note
from .features import Absent, find_module, need
from .files import in_torch, torch_dtype
from .reading import read_config


def module_of(model: Model) -> Any:
    name = family_of(model).sglang.module
    if (module := find_module(name)) is None:
        raise Absent(f"this release has no {model.family} model", name)
    return module


@functools.lru_cache(maxsize=4)
def load_config(model: Model, dtype: Dtype) -> Any:
    module_of(model)
    return read_config(hf_config(model, dtype))


@contextlib.contextmanager
def _defaults(dtype: Dtype, device: str) -> Iterator[None]:
    torch.set_default_dtype(torch_dtype(dtype))
    # Parameters are either loaded or never read, and the largest would take a while to poison.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with contextlib.nullcontext() if device == "cpu" else torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]


@contextlib.contextmanager
def _as_launched(family: InSglang) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if family.environment:
            stack.enter_context(mock.patch.dict(os.environ, family.environment))
        if family.quantization_lookup:
            # The model would look for a quantization config in its checkpoint's folder. A case has neither.
            note("model-folder")
            stack.enter_context(mock.patch(family.quantization_lookup, lambda _: None))
        yield


def construct(case: ServingCase, config: Any, device: str) -> Any:
    architecture = config.architectures[0]
    model_class = getattr(module_of(case.model), architecture, None)
    if model_class is None:
        raise Absent(f"this release has no {architecture}", architecture)
    if torch.cuda.is_initialized():
        # SGLang shares rotary tables between models, and sizing builds its model off the GPU.
        need("_ROPE_DICT", "sglang.srt.layers.rotary_embedding.factory").clear()
    launched = _as_launched(family_of(case.model).sglang)
    with _defaults(case.server.dtype, device), launched, packing.building(case.model.packing):
        try:
            return model_class(config=config, quant_config=packing.parsed_config(case.model.packing))
        except AssertionError as error:
            if case.layout.dp > 1 and "tensor parallel world size" in str(error).lower():
                raise Absent(f"this release has no DP attention for {architecture}") from None
            in_deep_gemm = traceback.extract_tb(error.__traceback__)[-1].filename.endswith("deep_gemm.py")
            if in_deep_gemm and not family_of(case.model).gated:
                raise Absent("this release's lora_triton runner has no non-gated experts") from None
            raise


def checkpoint_tensors(case: ServingCase) -> list[tuple[str, torch.Tensor]]:
    return list(in_torch(folders.of_model(case).own_weights).items())


def load_weights(case: ServingCase, model: Any) -> None:
    for parameter in model.parameters():
        parameter.zero_()
    model.load_weights(checkpoint_tensors(case))


def register(config: Config, implementation: str | None, root: Path) -> None:
    """Importing all of SGLang's models would take longer than the case."""
    classes = served.entry_classes(root)
    names = [*config["architectures"], *((config.get("text_config") or {}).get("architectures") or ())]
    wanted = {classes.get(name, served.FALLBACK) for name in names}
    if implementation == served.FALLBACK:
        wanted.add(served.FALLBACK)
    registry = need("ModelRegistry", "sglang.srt.models.registry")
    for name in sorted(wanted):
        entry = importlib.import_module(f"sglang.srt.models.{name}").EntryClass
        registry.models.update(
            {kind.__name__: kind for kind in (entry if isinstance(entry, list) else [entry])}
        )
