"""Sharing out GPUs, which needs none to test."""

import collections
import itertools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lora_conformance.cases import limits
from lora_conformance.cases.observations import Locus, Stop
from lora_conformance.harness.failures import Failure, Outcome
from lora_conformance.harness.workers import compilation, gpus, sanitizer
from lora_conformance.kernels.monitors import watchdog
from lora_conformance.kernels.place import Place


def test_only_a_rank_that_gets_somewhere_has_a_heartbeat(monkeypatch, tmp_path):
    looks, beats = threading.Semaphore(0), []
    monkeypatch.setattr(watchdog, "_SECONDS_BETWEEN_BEATS", 0.001)
    monkeypatch.setattr(Path, "touch", lambda path: beats.append(path.name))

    def beats_in_50_looks(launches):
        def progress():
            looks.release()
            return next(launches)

        beats.clear()
        with watchdog.watching(progress, Place(tmp_path, "cuda", tmp_path), worker=7):
            for _ in range(50):
                looks.acquire()
        return beats.count("7.heartbeat")

    assert beats_in_50_looks(itertools.repeat(0)) < 20
    assert beats_in_50_looks(itertools.count()) > 40


def test_workers_take_the_gpus_in_turn():
    assert [gpus.placement(1, worker, 3) for worker in range(5)] == [(0,), (1,), (2,), (0,), (1,)]


@pytest.mark.parametrize("count", range(1, 9))
def test_ranks_get_a_gpu_each_if_there_are_enough_and_else_share_one(count):
    for ranks in (2, 4, 8):
        for worker in range(10):
            placed = gpus.placement(ranks, worker, count)
            assert len(placed) == ranks
            assert set(placed) <= set(range(count))
            assert len(set(placed)) == (ranks if ranks <= count else 1)


def test_two_workers_on_eight_gpus_can_run_four_ranks_each():
    assert not set(gpus.placement(4, 0, 8)) & set(gpus.placement(4, 5, 8))


def test_no_gpu_of_a_multi_gpu_world_is_used_by_another_and_nobody_deadlocks(tmp_path):
    holders, guard, clashes = collections.defaultdict(list), threading.Lock(), []

    def work(worker):
        pool = gpus.GpuPool(tmp_path, worker, "abcdef")
        for turn in range(60):
            with pool.lease((1, 2, 4, 8)[(turn + worker) % 4]) as placed:
                with guard:
                    for gpu in set(placed):
                        holders[gpu].append(len(set(placed)))
                        clashes.extend([gpu] * (len(holders[gpu]) > 1 and max(holders[gpu]) > 1))
                threading.Event().wait(0.001)
                with guard:
                    for gpu in set(placed):
                        holders[gpu].remove(len(set(placed)))
        return worker

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(work, range(6), timeout=120)) == list(range(6))
    assert clashes == []


def test_workers_that_number_the_gpus_differently_still_exclude_each_other(tmp_path):
    first, second = gpus.GpuPool(tmp_path, 0, ["x", "y"]), gpus.GpuPool(tmp_path, 2, ["v", "w", "x"])
    order = []

    def take_one():
        with second.lease(1) as placed:
            order.append(placed)

    with first.lease(2):
        (other := threading.Thread(target=take_one)).start()
        other.join(0.2)
        order.append("released")
    other.join()
    assert order == ["released", (2,)]


def test_a_large_case_waits_for_another_and_a_small_one_does_not(tmp_path):
    pool, order = gpus.GpuPool(tmp_path, 0, ["x"]), []

    def take(is_large):
        with pool.lease(1, is_large):
            order.append("large" if is_large else "small")

    with pool.lease(1, is_large=True):
        (other := threading.Thread(target=take, args=(True,))).start()
        other.join(0.2)
        take(False)
        order.append("released")
    other.join()
    assert order == ["small", "released", "large"]


@pytest.mark.parametrize(
    ("name", "is_large"),
    [("int32-expert-offset", True), ("int32-token-offset", True), ("rslora-ignored", False)],
)
def test_the_cases_past_element_2_to_the_31_are_large(pinned_case, name, is_large):
    assert limits.is_large(pinned_case(name)) == is_large


def test_cuda_without_a_gpu_is_an_error_and_no_fall_back(command):
    done = command("run", "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert "needs an NVIDIA GPU" in done.stderr


def test_a_sanitizer_report_becomes_a_finding(tmp_path):
    (tmp_path / "1").write_text(
        "========= Invalid __global__ read of size 16 bytes\n=========     at some_kernel+0x40 in a.py:3\n"
    )
    aborted = Outcome(failures=[Failure("crash", Locus(aspect="died of SIGABRT", exit_code=-6), "")])
    (found,) = sanitizer.Watch(logs=tmp_path).added_to(aborted).failures
    assert found.key == ("out-of-bounds", "some_kernel")


def test_no_case_gets_a_kernel_that_sglang_kept_from_an_earlier_one(pinned_release, tmp_path):
    """SGLang's cache is switched on here, on a CPU, and the look at it is made in the process that imports it."""
    script = f"""
import pathlib, sys
from lora_conformance.kernels.cuda import gpu
from lora_conformance.kernels.bridge import startup
startup.import_sglang(pathlib.Path({str(pinned_release.root)!r}), "compiler", cache.folder("bytecode"))
from sglang.kernels.ops.lora.dense.chunked_sgmv_shrink import _chunked_lora_shrink_kernel as kernel
kernel.kernel_cache[64, 1, 16] = "built for another dtype"
gpu.begin_case()
print(kernel.kernel_cache)
"""
    command = [sys.executable, "-c", "from lora_conformance.harness.targets import cache" + script]
    environment = os.environ | {"SGLANG_USE_CUSTOM_TRITON_KERNEL_CACHE": "1", "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["{}"], done.stderr


def test_only_a_failure_on_record_is_blamed_on_an_old_triton():
    other = Stop(
        "does-not-compile", "arange's range must be a power of 2", locus=Locus(kernel="fused_moe_kernel")
    )
    assert compilation.unless_triton_is_too_old(other, "3.6.0") == other
    on_record = Stop(
        "does-not-compile",
        "(`_semantic` argument must be provided outside of JIT functions.)",
        locus=Locus(kernel="fused_moe_kernel"),
    )
    assert [
        compilation.unless_triton_is_too_old(on_record, version).kind for version in ("3.6.0", "3.7.1")
    ] == ["absent", "does-not-compile"]
