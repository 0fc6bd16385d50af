"""Times the MoE LoRA kernels on Triton's interpreter, stock and sped up, and compares every bit.

python benchmarks/interpreter.py
"""

import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lora_conformance.harness import targets
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.workers.launcher import fork_server
from lora_conformance.harness.workers.messages import Hello

CASES = 60


def time_launches(log: Path) -> None:
    """Runs in each worker. The time includes the suite's bounds checks, on both sides."""
    from triton.runtime.interpreter import InterpretedFunction

    stock = InterpretedFunction.run

    def run(*args: Any, **kwargs: Any) -> Any:
        started = time.process_time()
        try:
            return stock(*args, **kwargs)
        finally:
            with log.open("a") as file:
                print(time.process_time() - started, file=file)

    InterpretedFunction.run = run


def main() -> None:
    # Imported here, since each worker runs this file too, and needs no Hypothesis.
    import ci_cases

    target = targets.resolve(str(targets.PINNED))
    with fork_server(target.root, "cpu") as home, tempfile.TemporaryDirectory() as folder:
        for name, cases in ci_cases.by_property(seed=0):
            if not name.startswith(("moe_kernels/classic", "moe_kernels/virtual")):
                continue
            logs = [Path(folder, f"{Path(name).name}-{speed}") for speed in ("stock", "fast")]
            hellos = [Hello(log is logs[0], (__file__, str(log))) for log in logs]
            with contextlib.ExitStack() as stack:
                workers = [
                    stack.enter_context(contextlib.closing(Evaluator(target, "cpu", home, hello=h)))
                    for h in hellos
                ]
                equal = 0
                for case in itertools.islice(cases, CASES):
                    stock, fast = (
                        {spot: t.tobytes() for spot, t in w.observe(case).tensors.items()} for w in workers
                    )
                    equal += stock == fast
            slow, quick = (sum(map(float, log.read_text().split())) for log in logs)
            print(
                f"{name}: stock {slow:.1f} s, sped up {quick:.2f} s, {slow / quick:.1f} times;",
                f"{equal} of {CASES} cases bit for bit",
            )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        time_launches(Path(sys.argv[1]))
    else:
        main()
