"""The process that imports SGLang once, and forks a worker for each connection.

It lives for as long as its standard input is open, so it cannot outlast the run that started it.
"""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from ...kernels.place import Place
from ..errors import CannotTest, one_line
from .messages import PROBES, Hello, Job, Ready

_IMPORT_LATE = "LORA_CONFORMANCE_IMPORT_IN_EACH_WORKER"

_SECONDS_BETWEEN_TRIMS = 2.0


def _trim_heap() -> None:
    """torch's aligned allocations leave holes that glibc neither reuses nor returns: 300 kB for each case."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _answer(function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """The function's result, or what it raised."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return CannotTest(f"{type(error).__name__}: {one_line(error)[:300]}")


class ForkServer:
    def __init__(self, home: Path, root: Path, device: str, bytecode: Path) -> None:
        self.home, self.root, self.device, self.bytecode = home, root, device, bytecode
        self.failure: str | None = None
        self.shows_output, self._terminal, self._rank = json.loads(sys.argv[6])
        self.imports_in_each_worker = device == "cuda" and _IMPORT_LATE in os.environ

    def _import(self) -> None:
        try:
            from ...kernels.bridge import startup
            from ...kernels.monitors import debugger, tracer

            debugger.install(self.home, self.shows_output, self._terminal, self._rank)
            tracer.install(self.root, json.loads((self.home / PROBES).read_bytes()))
            startup.import_sglang(self.root, self.device, self.bytecode)
            tracer.end_import()
            # The warm-up's cases would print, and stop at breakpoints.
            if self.device == "cpu" and not self.shows_output:
                from ...kernels import runner

                runner.warm_up(Place(self.root, self.device, self.home))
        except BaseException as error:
            traceback.print_exc()
            self.failure = self._why_no_import(error)

    def _why_no_import(self, error: BaseException) -> str:
        startup = sys.modules.get("lora_conformance.kernels.bridge.startup")
        if startup and isinstance(error, startup.CannotImport):
            return f"cannot import SGLang from {self.root}: {one_line(error)[:300]}"
        cause = f"{type(error).__name__}: {one_line(error)[:300]}"
        if "sglang" not in sys.modules:
            return f"cannot prepare the import of SGLang: {cause}"
        from ...kernels.bridge.failures import bridging_file

        return f"a seam has moved in {self.root}: {cause} (bridged in {bridging_file(error)})"

    def _import_without_starting_cuda(self) -> None:
        from ...kernels.cuda import forking

        if self.imports_in_each_worker:
            # These leave CUDA alone, and are half of the import.
            for name in ("torch._dynamo", "transformers.configuration_utils"):
                importlib.import_module(name)
            return
        try:
            with forking.answering_queries():
                self._import()
        except forking.NoGpu as error:
            self.failure = str(error)
            return
        if not forking.children_can_use_cuda():
            # This release started CUDA after all. Importing anew in each worker is slow, but always works.
            os.execve(sys.executable, sys.orig_argv, os.environ | {_IMPORT_LATE: "1"})

    def _prepare_worker(self, hello: Hello) -> Ready:
        if hello.forks_engines and self.device == "cuda" and not self.failure:
            from ...kernels.stand_ins import gpu_engine

            gpu_engine.start_cuda_in_schedulers_only()
        if self.imports_in_each_worker:
            self._import()
        if self.failure:
            return Ready(os.getpid(), self.failure)
        from ...kernels import runner
        from ...kernels.bridge import swapping
        from ...kernels.monitors import tracer

        environment = runner.prepare(self.device, hello.stock)
        if self.imports_in_each_worker:
            environment["import"] = "in each worker"
        if hello.prelude:
            sys.argv = list(hello.prelude)
            runpy.run_path(hello.prelude[0], run_name="__main__")
        if hello.swap and (error := _answer(swapping.swap, self.root, *hello.swap)):
            return Ready(os.getpid(), f"cannot swap {hello.swap.function}: {error}")
        return Ready(os.getpid(), environment=environment, reached=frozenset(tracer.on_import))

    def _functions(self) -> dict[str, Callable[..., object]]:
        from ...kernels import runner
        from ...kernels.bridge import parser, reading
        from ...kernels.cuda import compiler
        from ...kernels.drivers.engine import script

        place = functools.partial(Place, self.root, self.device, self.home)
        return {
            "observe": lambda case, *world: runner.observe(case, place(*world)),
            "compile": compiler.compile_one,
            "parse flags": functools.partial(_answer, parser.parse),
            "spell flags": functools.partial(_answer, parser.as_words),
            "weight files": functools.partial(_answer, reading.weight_files),
            "quantization methods": functools.partial(_answer, reading.quantization_methods),
            "override": functools.partial(_answer, reading.overridden),
            "run script": functools.partial(_answer, script.run_in_a_fork, place=place()),
        }

    def _work(self, connection: Connection) -> None:
        log = os.open(self.home / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        if not self.shows_output:
            os.dup2(log, 1)
            os.dup2(log, 2)
        faulthandler.enable(log, all_threads=False)
        faulthandler.register(signal.SIGUSR1, log, all_threads=False)
        ready = self._prepare_worker(connection.recv())
        connection.send(ready)
        if ready.failure:
            return
        functions, trimmed = self._functions(), time.monotonic()
        while True:
            if time.monotonic() - trimmed > _SECONDS_BETWEEN_TRIMS:
                _trim_heap()
                trimmed = time.monotonic()
            job: Job = connection.recv()
            # The log is only read for the job that a worker dies in.
            os.ftruncate(log, 0)
            connection.send(functions[job.function](*job.arguments))

    def _fork(self, listener: socket.socket) -> None:
        accepted, _ = listener.accept()
        if os.fork():
            accepted.close()
            return
        try:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._work(Connection(accepted.detach()))
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _reap(self, *_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                (self.home / f"{ended[0]}.exit").write_text(str(os.waitstatus_to_exitcode(ended[1])))

    def _watch_owner(self) -> None:
        """Watches from a process of its own, so that this also works during the import."""
        if os.fork():
            return
        os.close(int(sys.argv[5]))
        select.select([0], [], [])
        group = os.getpgid(0)
        os.setpgid(0, 0)
        os.killpg(group, signal.SIGKILL)
        shutil.rmtree(self.home, ignore_errors=True)
        os._exit(0)

    def serve(self) -> None:
        self._watch_owner()
        listener = socket.socket(fileno=int(sys.argv[5]))
        # Nothing that the import builds is garbage.
        gc.disable()
        if self.device == "cuda":
            self._import_without_starting_cuda()
        else:
            self._import()
        # Untouched by the collector, the imported objects stay shared between workers.
        gc.freeze()
        # The interpreter makes millions of short-lived objects, and few cycles.
        gc.set_threshold(20_000)
        gc.enable()
        signal.signal(signal.SIGCHLD, self._reap)
        while True:
            self._fork(listener)


if __name__ == "__main__":
    ForkServer(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], Path(sys.argv[4])).serve()
