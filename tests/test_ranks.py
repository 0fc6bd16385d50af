"""What ranks leave running between cases."""

from pathlib import Path

import psutil

from lora_conformance.cases.types import Adapter, Batch, Layout, Model, ServingCase
from lora_conformance.harness.evaluate import evaluator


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
