"""Runs a user's script in a process that has imported SGLang, and lets its engines start on this machine."""

import contextlib
import importlib
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from ....cases import launches
from ... import runner
from ...bridge import models, parser, runtime, startup
from ...bridge.features import around, need
from ...place import Place
from ...stand_ins import any_model, cpu, engine, gpu_engine
from . import processes, start

# SGLang decides on shared-expert fusion as on this card.
_CARD = "H100"
# Defaults that keep an engine small, on a CPU or a GPU.
_ON_EITHER = {
    "moe_runner_backend": "triton",
    "max_total_tokens": 8192,
    "max_running_requests": 32,
    "max_mamba_cache_size": 160,
}
# A state-space model's usual cache needs a GPU, and the other one does without overlap.
_ON_A_CPU = {
    "mamba_radix_cache_strategy": "no_buffer",
    "disable_overlap_schedule": True,
    "disable_prefill_cuda_graph": True,
}


def _small(config: dict[str, Any]) -> dict[str, Any]:
    """One KV pool serves sliding and full attention alike, unless the layers differ in their sizes."""
    layers_differ = {"per_layer_config", "global_head_dim"} & launches.text_of(config).keys()
    return _ON_EITHER | {"disable_hybrid_swa_memory": not layers_differ}


def _adapt_engines(root: Path, device: str, home: Path) -> None:
    def fitted(given: dict[str, Any]) -> dict[str, Any]:
        config = PretrainedConfig.get_config_dict(given["model_path"])[0]
        models.register(config, given.get("model_impl"), root)
        defaults, ranks = _small(config), given.get("tp_size", 1) * given.get("pp_size", 1)
        if device == "cpu":
            any_model.install(config, _CARD)
            defaults |= _ON_A_CPU
            given = given | {"attention_backend": any_model.attention_backend(config)}
        elif ranks > torch.cuda.device_count():
            gpu_engine.run_on([0] * ranks)
        return start.on_this_machine(given, defaults, Path(tempfile.mkdtemp(prefix="e", dir=home)))

    @around(runtime.engine_class(), "__init__")
    def init(stock: Any, self: Any, **given: Any) -> None:
        if "model_path" not in given:
            raise TypeError(
                "under `lora-conformance python`, give Engine its arguments by name, with model_path"
            )
        stock(self, **fitted(given))

    @around(importlib.import_module("sglang.srt.server_args"), "prepare_server_args")
    def read_a_launch_command(stock: Any, words: list[str]) -> Any:
        parsed = parser.parse(words)
        given = {name: parsed.values[name] for name in parsed.given}
        # Without a model, SGLang's parser has its say.
        flags = fitted(given) if "model_path" in given else {}
        added = {name: value for name, value in flags.items() if value != given.get(name)}
        return stock([*words, *parser.as_words(added)])


def _keep_the_scripts_tensors_on_the_cpu() -> None:
    """A script that calls a function of SGLang's means "cpu" as it says it. Only a scheduler's stands for a GPU."""
    outside_a_scheduler = contextlib.ExitStack()
    outside_a_scheduler.enter_context(cpu.as_another_device())

    @around(need("Scheduler", "sglang.srt.managers.scheduler"), "__init__")
    def init(stock: Any, *args: Any, **kwargs: Any) -> None:
        outside_a_scheduler.close()
        stock(*args, **kwargs)


def _adapt(root: Path, device: str, home: Path) -> None:
    _keep_the_scripts_tensors_on_the_cpu()
    _adapt_engines(root, device, home)
    processes.fork_for_spawn()
    torch.set_grad_enabled(True)
    torch.use_deterministic_algorithms(False)


def prepare(root: Path, device: str, home: Path, bytecode: Path) -> None:
    """Imports SGLang into a new process."""
    processes.die_with(os.getppid())
    if device == "cuda":
        gpu_engine.start_cuda_in_schedulers_only()
    startup.import_sglang(root, device, bytecode)
    runner.install_speed_up(device)
    engine.install(device)
    _adapt(root, device, home)


def run_in_a_fork(path: str, output: str, seconds: float, place: Place) -> int | None:
    """Runs a script in a fork of a worker. Returns the exit code, or None if time runs out."""
    engine.install(place.device)
    worker = os.getpid()

    def adapt_and_run() -> None:
        processes.die_with(worker)
        log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        _adapt(place.root, place.device, place.scratch)
        run([path])

    process = multiprocessing.get_context("fork").Process(target=adapt_and_run)
    process.start()
    process.join(seconds)
    code = process.exitcode
    process.kill()
    return code


def run(words: list[str]) -> None:
    """Runs what Python would for these words: a file, or -m and a module, and then its arguments."""
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(words[0]).resolve().parent))
    try:
        if is_module:
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(words[0]).absolute()), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        sys.exit(1)
