"""Forks a process for each engine, since a used engine does not replay a history, and leaves nothing of it."""

import contextlib
import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ....cases.observations import Locus, Observation, Stop
from ....cases.types import ArchitectureCase, Case, EngineCase
from ...bridge.features import Absent
from ...interpreter import launches
from ...place import Place
from ...stand_ins import engine, gpu_engine, usage
from . import processes

# Starts an engine with its files in the folder, and notes what it does.
Play = Callable[[Any, Path, processes.Stops, Observation], None]


def _play(play: Play, case: Case, place: Place, folder: Path) -> Observation:
    seen = Observation()
    stops = processes.Stops(folder, place.root)
    try:
        tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
        if place.gpus:
            gpu_engine.run_on(place.gpus)
        launches.listeners[:] = [processes.count_launch]
        try:
            play(case, folder, stops, seen)
        finally:
            # Each further process that fails sends one, and it would cut the result short.
            signal.signal(signal.SIGQUIT, signal.SIG_IGN)
    except BaseException as error:
        seen.stop = stops.explain(error)
    seen.stand_ins |= usage.used
    return seen


def _reap_all() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def observe(play: Play, case: Case, place: Place, seen: Observation) -> None:
    if isinstance(case, ArchitectureCase) and place.device != "cpu":
        raise Absent("an architecture's case runs on a CPU only", is_environment=True)
    engine.install(place.device)
    if isinstance(case, EngineCase) and case.engine.http_workers:
        engine.prepare_http_server()
    processes.supervise(Place(place.root, place.device, place.scratch))
    with tempfile.TemporaryDirectory(dir=place.scratch, prefix="e") as name:
        result = Path(name, "observation")
        if not (host := os.fork()):
            try:
                result.write_bytes(pickle.dumps(_play(play, case, place, Path(name))))
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(host, 0)[1])
        # Each of the engine's processes dies with its parent.
        _reap_all()
        if result.exists():
            seen.absorb(pickle.loads(result.read_bytes()))
        elif stop := processes.first_stop_in(Path(name)):
            # A process of the HTTP server has failed, and told the first one to quit.
            seen.stop = stop
        elif code in (0, -signal.SIGKILL):
            seen.stop = Stop("error", "the engine's process ended without a result")
        else:
            locus = Locus(aspect="died", exit_code=code)
            seen.stop = Stop("crash", f"the engine's process ended with {code}", locus=locus)
