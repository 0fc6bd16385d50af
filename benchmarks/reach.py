"""Says what each property of `ci` costs, and how much of it reaches statements of LoRA's that nothing else does.

    python benchmarks/reach.py [SEED]

A property whose later cases reach nothing new, within it or beside it, is where `ci` can save time.
"""

import json
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import ci_cases

from lora_conformance.harness import change, targets
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.targets.base import Base
from lora_conformance.harness.workers.launcher import fork_server

WORKERS = 2


def trace(home, seed, worker):
    """By property, each case's seconds and statements."""
    judge, found = Evaluator(targets.resolve(str(targets.PINNED)), "cpu", home, worker), {}
    for name, cases in list(ci_cases.by_property(seed))[worker::WORKERS]:
        for case in cases:
            started = time.monotonic()
            reached = judge.observe(case).reached
            found.setdefault(name, []).append((time.monotonic() - started, frozenset(reached)))
    judge.close()
    return found


def main(seed):
    root = targets.resolve(str(targets.PINNED)).root
    probes = json.dumps(change.of(root, Base(), seeks_all_of_lora=True).probes()).encode()
    with fork_server(root, "cpu", probes=probes) as home, ProcessPoolExecutor(WORKERS) as pool:
        parts = pool.map(trace, [home] * WORKERS, [seed] * WORKERS, range(WORKERS))
        traced = {name: cases for part in parts for name, cases in part.items()}
    reached = {name: frozenset().union(*(own for _, own in cases)) for name, cases in traced.items()}
    properties = Counter(statement for own in reached.values() for statement in own)
    print(f"{len(properties):,} statements are reached\n")
    print("seconds  cases  reached  by it alone  by its second half alone  in its second half only  property")
    for name, cases in sorted(traced.items(), key=lambda item: -sum(seconds for seconds, _ in item[1])):
        early = frozenset().union(*(own for _, own in cases[: (len(cases) + 1) // 2]))
        alone = {statement for statement in reached[name] if properties[statement] == 1}
        figures = len(cases), len(reached[name]), len(alone), len(alone - early), len(reached[name] - early)
        seconds = sum(seconds for seconds, _ in cases)
        print("{:7.1f} {:6} {:8} {:12} {:25} {:24}  {}".format(seconds, *figures, name))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
