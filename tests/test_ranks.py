"""What ranks leave behind for later cases."""

import contextlib
from pathlib import Path

import psutil

from lora_conformance.cases.types import Adapter, Batch, Layout, Model, ServingCase
from lora_conformance.harness.evaluate import Evaluator, evaluator
from lora_conformance.harness.workers.launcher import fork_server
from lora_conformance.harness.workers.messages import Hello

DIES_HOLDING_EVERY_LOCK = """
import gc, os
from multiprocessing.synchronize import SemLock

if not os.fork():
    gc.unfreeze()
    for lock in [one for one in gc.get_objects() if issubclass(type(one), SemLock)]:
        lock.acquire(False)
    os._exit(0)
os.wait()
"""


def polling_threads(process):
    return sum(
        "gloo_tcp_loop" in name.read_text() for name in Path(f"/proc/{process.pid}/task").glob("*/comm")
    )


def test_a_rank_has_one_polling_thread_after_any_layouts(pinned_release):
    before = set(psutil.Process().children(recursive=True))
    model, adapters = Model(heads=4, kv_heads=4, hidden=32, inner=64), (Adapter(targets=("o_proj",)),)
    with evaluator(pinned_release) as judge:
        for tp in (2, 4, 2):
            case = ServingCase("layers", model, Layout(tp=tp), adapters=adapters, steps=(Batch(),))
            assert judge.evaluate(case).verdict == "pass"
        started = set(psutil.Process().children(recursive=True)) - before
        assert [count for count in map(polling_threads, started) if count] == [1, 1, 1, 1]


def test_a_rank_that_dies_with_a_lock_holds_up_no_later_case(pinned_release, tmp_path):
    (tmp_path / "dies.py").write_text(DIES_HOLDING_EVERY_LOCK)
    hello = Hello(prelude=(str(tmp_path / "dies.py"),))
    with (
        fork_server(pinned_release.root, "cpu") as home,
        contextlib.closing(Evaluator(pinned_release, "cpu", home, hello=hello)) as judge,
    ):
        case = ServingCase("layers", adapters=(Adapter(targets=("o_proj",)),), steps=(Batch(),))
        assert judge.evaluate(case).verdict == "pass"
