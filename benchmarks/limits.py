"""Grows a case along one axis until it meets a limit, and replays the largest one that is allowed.

python benchmarks/limits.py [AXIS ...]
"""

import bisect
import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
from profiles import shared_out_bytes

from lora_conformance.cases import files, limits
from lora_conformance.cases.types import (
    Adapter,
    AlignmentCase,
    Batch,
    Case,
    Layer,
    Layout,
    MappingCase,
    MappingStep,
    Model,
    Request,
    Segment,
    Server,
    ServingCase,
)
from lora_conformance.cases.validity import problem
from lora_conformance.models.registry import SIMPLEST_MOE

MOST_BYTES, MOST_SECONDS = 8e9, 300
EXPERTS = ("experts.gate_proj", "experts.up_proj", "experts.down_proj")
ONE_TOKEN = (Batch(),)


def dense(model: Model, server: Server, steps: tuple[Batch, ...] = ONE_TOKEN, rank: int = 1) -> Case:
    return ServingCase("layers", model, Layout(), server, (Adapter(rank, float(rank), ("o_proj",)),), steps)


def moe(experts: int, tokens: int) -> Case:
    model = Model(SIMPLEST_MOE, (Layer("attention", "moe"),), experts=experts, top_k=1)
    return ServingCase("layers", model, adapters=(Adapter(targets=EXPERTS),), steps=(prefill(tokens),))


def prefill(tokens: int, scored: bool = False) -> Batch:
    return Batch((Request(0, tokens),), scores_prompt=scored)


AXES: dict[str, Callable[[int], Case]] = {
    "mapping": lambda n: MappingCase("kernel", steps=(MappingStep((Segment(0, n),) * 2),)),
    "alignment": lambda n: AlignmentCase("naive", 1024, 16, slots=n, segments=(Segment(0, 1 << 14),)),
    "weights": lambda n: dense(Model(hidden=4096, inner=8 * n), Server()),
    "layers": lambda n: dense(Model(layers=(Layer(),) * min(n, 513)), Server()),
    "pool": lambda n: dense(Model(hidden=1024), Server(dtype="float32", slots=n, max_rank=1024)),
    "adapter": lambda n: dense(Model(hidden=8 * n), Server(backend="torch_native", max_rank=1024), rank=1024),
    "tokens": lambda n: dense(Model(hidden=4096), Server(), (prefill(n),)),
    "requests": lambda n: dense(Model(), Server(), (Batch((Request(0, 1024), *[Request()] * n)),)),
    "experts": lambda n: moe(n, 1),
    "routes": lambda n: moe(8, n),
    "logprobs": lambda n: ServingCase(
        "logprobs",
        server=Server(dtype="float32"),
        adapters=(Adapter(targets=("o_proj",)),),
        steps=(prefill(n, scored=True),),
        tier="real",
    ),
}


def largest(grown: Callable[[int], Case]) -> int:
    def is_past(n: int) -> bool:
        return bool(problem(grown(n)) or limits.excess(grown(n)))

    return bisect.bisect_left(range(1, (1 << 20) + 1), True, key=is_past)


def measure(axis: str) -> None:
    size = largest(AXES[axis])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.json")
        path.write_bytes(files.dumps(AXES[axis](size)))
        command = [sys.executable, "-m", "lora_conformance.cli.main", "replay", path, "--sglang=1.0.1"]
        run, peak, seconds = psutil.Popen(command, stdout=subprocess.DEVNULL), 0, dict[int, float]()
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = (run, *run.children(recursive=True))
                peak = max(peak, sum(map(shared_out_bytes, family)))
                seconds |= {process.pid: sum(process.cpu_times()[:2]) for process in family}
                if peak > MOST_BYTES or sum(seconds.values()) > MOST_SECONDS:
                    run.terminate()
                run.wait(0.5)
    figures = f"{sum(seconds.values()):.0f} CPU-seconds, {peak / 1e9:.1f} GB"
    print(f"{axis} at {size}: exit {run.wait()}, {figures}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or AXES:
        measure(name)
