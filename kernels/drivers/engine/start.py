"""Starts `sglang.Engine` on this machine: for a case's deployment, or with a script's own flags."""

import os
from pathlib import Path

import torch

from ....cases.adapter_files import adapter_name
from ....cases.deployment import CACHE_FOLDER, Deployment
from ....cases.events import name_index
from ....cases.server_flags import Flags
from ....cases.types import Flaw, Load
from ...bridge import files, runtime
from ...monitors import debugger
from ...stand_ins import cache_tiers, engine, gpu_engine, memory_saver, ranks, speculation
from . import agreement, sockets


def on_this_machine(flags: Flags, defaults: Flags, folder: Path) -> Flags:
    """Installs the stand-ins that the flags need, and returns the arguments. A release may lack any default."""
    sockets.keep_private(folder)
    agreement.watch(folder)
    # The default store listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    if torch.cuda.is_available():
        if flags.get("enforce_piecewise_cuda_graph"):
            gpu_engine.allow_compilation()
        return runtime.offered(gpu_engine.arguments() | defaults) | flags
    if flags.get("speculative_algorithm") == "NGRAM":
        speculation.install()
    if flags.get("enable_memory_saver"):
        memory_saver.install()
    # A decode server moves the keys and values of a retracted request to the host.
    if flags.get("enable_hierarchical_cache") or flags.get("disaggregation_mode") == "decode":
        cache_tiers.install()
    if flags.get("enable_lora_overlap_loading") or flags.get("lora_backend") == "triton_v2":
        engine.watch_streams()
    eager = {name: value for name, value in flags.items() if "cuda_graph" not in name}
    # A release that has piecewise graphs captures them on a CPU too, and cannot.
    forced = {"device": "cpu", "disable_piecewise_cuda_graph": True}
    return runtime.offered(defaults) | eager | runtime.offered(forced)


def adapter_path(deployment: Deployment, folder: Path, index: int, flaw: Flaw | None = None) -> str:
    """Writes the adapter's folder, the first time."""
    path = folder / "-".join(filter(None, (adapter_name(index), flaw)))
    if not path.exists():
        files.write(deployment.adapter_folder(index, flaw), path)
    return str(path)


def path_for(deployment: Deployment, folder: Path, load: Load) -> str:
    if load.flaw or not deployment.folder_for_each_name:
        return adapter_path(deployment, folder, load.adapter, load.flaw)
    path = folder / adapter_name(name_index(load))
    files.write(deployment.adapter_folder(load.adapter, None), path)
    return str(path)


def paths(deployment: Deployment, folder: Path) -> Flags:
    """Writes the model and the start-up's adapters, and returns the flags that name them."""
    if not (model := folder / "model").exists():
        files.write(deployment.model_folder(0), model)
    return {"model_path": str(model)} | deployment.lora_paths(lambda i: adapter_path(deployment, folder, i))


def arguments(deployment: Deployment, defaults: Flags, folder: Path) -> Flags:
    """Puts the deployment's files and variables in place, and returns the fields of its ServerArgs."""
    runtime.set_environment(deployment.variables)
    ranks.give_each_a_clock()
    if cache := deployment.variables.get(CACHE_FOLDER):
        os.environ[CACHE_FOLDER] = str(folder / cache)
    under_the_suite = {
        "skip_tokenizer_init": True,
        "random_seed": 0,
        "log_level": debugger.log_level(),
        # The suite tells a hang by itself, and a debugger may hold the scheduler for long.
        "watchdog_timeout": 1e6,
    }
    flags = on_this_machine(runtime.spelled(deployment.flags), under_the_suite | defaults, folder)
    return runtime.required(flags) | paths(deployment, folder)
