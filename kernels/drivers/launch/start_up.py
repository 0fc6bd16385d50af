"""Has SGLang resolve a launch for its card, and start it at true widths on tensors that hold no values."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ....cases import launches
from ....cases.adapter_files import adapter_name
from ....cases.observations import Observation
from ....cases.types import ArchitectureCase
from ....models.keys import keys_of
from ...bridge.features import need, need_module
from ...stand_ins import any_model
from ...stand_ins.usage import note
from ..engine import sockets
from ..engine.processes import Stopped, Stops
from . import arguments, files, inspection


def _build_on_meta(case: ArchitectureCase) -> None:
    loaders = need_module("sglang.srt.model_loader.loader")
    shapes = {
        adapter_name(index): {key: tensor.shape for tensor in adapter.tensors for key in keys_of(tensor)}
        for index, adapter in enumerate(case.adapters)
    }

    def load_model(loader: Any, *, model_config: Any, **_: Any) -> Any:
        note("no-values")
        with loaders.set_default_torch_dtype(model_config.dtype), torch.device("meta"):
            return loaders._initialize_model(model_config, loader.load_config).eval()

    def weights(_loader: Any, source: Any, *_: Any, **__: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for key, shape in shapes[Path(source.model_or_path).name].items():
            yield key, torch.empty(shape, device="meta")

    stock = torch.Tensor.cpu
    torch.Tensor.cpu = lambda tensor, *args: tensor if tensor.is_meta else stock(tensor, *args)  # type: ignore[method-assign, assignment]
    loaders.DefaultModelLoader.load_model = load_model
    loaders.DefaultModelLoader._get_weights_iterator = weights


def _leave_when_ready(folder: Path, has_lora: bool) -> None:
    """Each rank puts each adapter into its pool, as a first request would have it do, and leaves."""
    runner = need("ModelRunner", "sglang.srt.model_executor.model_runner")
    owner, method = (inspection.manager_class(), "__init__") if has_lora else (runner, "load_model")
    stock = getattr(owner, method)

    def run_and_leave(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        Stops.current.note_start()
        for adapter in list(self.loras) if has_lora else ():
            self.fetch_new_loras({adapter})
        torch.distributed.barrier()
        (folder / "ready").touch()
        os._exit(0)

    setattr(owner, method, run_and_leave)


def play(case: ArchitectureCase, folder: Path, stops: Stops, seen: Observation) -> None:
    sockets.keep_private(folder)
    files.register_model(case, stops.root)
    seen.resolved = arguments.resolved_for_the_card(case, folder, stops)
    any_model.install(case)
    _build_on_meta(case)
    inspection.watch(case, folder)
    _leave_when_ready(folder, bool(seen.resolved["enable_lora"]))
    decided = {name: seen.resolved[name] for name in launches.DECIDED}
    try:
        need("Engine", "sglang.srt.entrypoints.engine")(**arguments.on_a_cpu(case, folder, decided))
    except (Exception, Stopped):
        # The engine takes its ranks' leaving for a death.
        if not (folder / "ready").exists():
            raise
    finally:
        inspection.collect(folder, seen)
