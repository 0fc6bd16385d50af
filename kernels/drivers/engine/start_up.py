"""Starts the engine at a model's true widths, on tensors that hold no values."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ....cases import deployment, launches
from ....cases.adapter_files import adapter_name
from ....cases.deployment import Deployment
from ....cases.folders import weights_file
from ....cases.observations import Observation
from ....cases.types import ArchitectureCase
from ....models import served
from ....models.keys import keys_of
from ...bridge import models, runtime
from ...bridge.features import around, call, need, need_module
from ...stand_ins import any_model, formats, images
from ...stand_ins.usage import note
from . import inspection, resolving, start, twins
from .processes import Stopped, Stops


def _keep_offsets_on_the_host() -> None:
    """Wrappers write short lists of offsets to their weights' device, and read them back."""
    make: Any = torch.tensor
    move = torch.Tensor.cpu

    def tensor(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        return make(*args, **kwargs | {"device": "cpu" if str(device) == "meta" else device})

    def cpu(tensor: torch.Tensor, *args: Any) -> torch.Tensor:
        return tensor if tensor.is_meta else move(tensor, *args)

    vars(torch)["tensor"], torch.Tensor.cpu = tensor, cpu  # type: ignore[method-assign, assignment]


def _in_file_order(file: Path, case: ArchitectureCase) -> list[tuple[str, tuple[int, ...]]]:
    """A safetensors file sorts its keys."""
    adapter = next(one for index, one in enumerate(case.adapters) if adapter_name(index) == file.parent.name)
    is_own = file.name == weights_file(adapter.is_pickled)
    holder = adapter.other_file if adapter.other_file and not is_own else adapter
    shapes = [(key, tensor.shape) for tensor in holder.tensors for key in keys_of(tensor)]
    return sorted(shapes) if file.suffix == ".safetensors" else shapes


def _note_fusion(model: Any, folder: Path) -> None:
    """The format of the weights and the card decide it, and a twin that serves must do alike."""
    counts = [
        getattr(one, "num_fused_shared_experts", 0)
        for one in model.modules()
        if hasattr(one, "moe_runner_config")
    ]
    if counts and not any(counts):
        inspection.leave_note(folder, Observation(resolved={"disable_shared_experts_fusion": True}))


def _build_on_meta(case: ArchitectureCase, folder: Path) -> None:
    loaders = need_module("sglang.srt.model_loader.loader")

    def load_model(loader: Any, *, model_config: Any, **_: Any) -> Any:
        note("no-values")
        quantization = formats.config_for(case.gpu, model_config, loader.load_config)
        with (
            formats.building(quantization),
            loaders.set_default_torch_dtype(model_config.dtype),
            torch.device("meta"),
        ):
            model = call(
                loaders._initialize_model, model_config, loader.load_config, quant_config=quantization
            )
            if quantization:
                formats.finish_loading(case.gpu, model)
        _note_fusion(model, folder)
        return model.eval()

    @around(loaders.DefaultModelLoader, "_get_weights_iterator")
    def weights(
        read: Any, loader: Any, source: Any, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, torch.Tensor]]:
        # The files are empty, but SGLang has to find and open them under the launch's load format.
        yield from read(loader, source, *args, **kwargs)
        for file in sorted(loader._prepare_weights(source.model_or_path, None, source.fall_back_to_pt)[1]):
            for key, shape in _in_file_order(Path(file), case):
                yield key, torch.empty(shape, device="meta")

    _keep_offsets_on_the_host()
    for kind in vars(loaders).values():
        if isinstance(kind, type) and issubclass(kind, loaders.BaseModelLoader):
            kind.load_model = load_model  # type: ignore[attr-defined]
    if fallback := sys.modules.get(f"sglang.srt.models.{served.FALLBACK}"):
        # It would allocate every parameter that it finds on the meta device.
        vars(fallback)["get_device"] = lambda *_: "meta"


def _load_late_ones(deployed: Deployment, folder: Path, manager: Any) -> None:
    """One that SGLang turns down has no buffers to look at. An architecture case judges the refusal."""
    reference = need("LoRARef", "sglang.srt.lora.lora_registry")
    for index, adapter in enumerate(deployed.adapters):
        if adapter.loaded != "at-start-up":
            path = start.adapter_path(deployed, folder, index)
            manager.load_lora_adapter(
                reference(lora_name=adapter.name, lora_path=path, pinned=adapter.pinned)
            )


def _leave_when_ready(deployed: Deployment, folder: Path, has_lora: bool) -> None:
    """Each rank puts each adapter into its pool, as a first request would have it do, and leaves."""
    runner = need("ModelRunner", "sglang.srt.model_executor.model_runner")
    owner, method = (inspection.manager_class(), "__init__") if has_lora else (runner, "load_model")

    @around(owner, method)
    def run_and_leave(stock: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        with formats.doubting_unfinished_weights():
            stock(self, *args, **kwargs)
        Stops.current.note_start()
        if has_lora:
            _load_late_ones(deployed, folder, self)
            for adapter in list(self.loras):
                self.fetch_new_loras({adapter})
        torch.distributed.barrier()
        (folder / "ready").touch()
        os._exit(0)


def play(case: ArchitectureCase, folder: Path, stops: Stops, seen: Observation) -> None:
    deployed = deployment.of(case)
    models.register(deployed.config, launches.flag(case, "model_impl"), stops.root)
    seen.resolved = resolving.resolved_for_the_card(case, folder, stops)
    images.install(case)
    any_model.install_for(case)
    if seen.resolved["quantization"]:
        formats.choose_as_on(case.gpu)
    _build_on_meta(case, folder)
    inspection.watch(case, folder)
    _leave_when_ready(deployed, folder, bool(seen.resolved["enable_lora"]))
    decided = {name: seen.resolved[name] for name in launches.DECIDED}
    deployed = dataclasses.replace(deployed, flags=deployed.flags | decided)
    # Before the ranks race to write the late ones.
    for index in range(len(deployed.adapters)):
        start.adapter_path(deployed, folder, index)
    try:
        runtime.engine_class()(**start.arguments(deployed, twins.defaults_for(deployed.config), folder))
    except (Exception, Stopped):
        # The engine takes its ranks' leaving for a death.
        if not (folder / "ready").exists():
            raise
    finally:
        inspection.collect(folder, seen)
