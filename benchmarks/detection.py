"""How long generated cases take to hit each fault that SGLang's own tracker knows of.

The property that is about a fault runs on a release that has it, with no pinned case, until a case hits it.
That case then runs on the first release without the fault. The import of SGLang is not counted.

python benchmarks/detection.py
"""

import collections
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from lora_conformance.cases.types import Case
from lora_conformance.fixtures import ci_cases
from lora_conformance.harness import known, targets
from lora_conformance.harness.evaluate import Evaluator, evaluator

SEEDS = (1, 2, 3)
# By release: each fault, and the start of its property's name.
FAULTS = {
    "0.5.10": {"ep-global-ids": "sizing/every_target", "ep-outer-rank": "slicing/every_rank_gets_its_share"},
    "0.5.11": {"kv-replication": "slicing/every_rank_gets_its_query"},
    "0.5.13": {
        "stale-graph-tail": "mapping/the_triton",
        "frozen-segments": "layers/graph_padded",
        "unload-keeps-slot": "loading/an_output",
        "one-payload": "loading/adapters_sent",
        "idle-rank": "ranks/under_dp",
    },
    "0.5.20": {
        "foreign-token-adapter": "ranks/under_dp",
        "wrapper-postprocess": "updates/any_chunking",
        "split-fused-a": "updates/any_chunking",
        "packed-dims": "updates/packed",
        "gated-virtual": "moe_kernels/virtual",
    },
    "1.0.1": {
        "foreign-token-sentinel": "mapping/the_triton",
        "expert-past-end": "moe_kernels/classic",
        "odd-rank-virtual": "moe_kernels/virtual",
        "q-without-v": "loading/every_tensor_of_a_dense",
        "rslora-ignored": "loading/every_tensor_of_a_dense",
        "mixed-outer-keys": "loading/shared_and_numbered",
        **dict.fromkeys(
            ("one-sided-experts", "peft-batched-experts", "late-shared-outer"),
            "loading/every_tensor_of_an_expert",
        ),
    },
}
KNOWN = known.load()
ENTRIES = {entry.id: entry for entry in KNOWN.entries}


def shows(judge: Evaluator, fault: str, case: Case) -> bool:
    """What another known fault of that release explains as well does not count."""
    version = judge.target.version
    return any(
        ENTRIES[fault].covers(case, found)
        and {other.id for other in KNOWN.explaining(case, found, version)} <= {fault}
        for found in judge.evaluate(case).failures
    )


def first_hit(judge: Evaluator, fault: str, start: str, seed: int) -> tuple[float, Case | None]:
    cases = next(cases for name, cases in ci_cases.by_property(seed) if name.startswith(start))
    started = time.monotonic()
    hit = next((case for case in cases if shows(judge, fault, case)), None)
    return time.monotonic() - started, hit


def search(release: str) -> dict[str, list[tuple[float, Case | None]]]:
    with evaluator(targets.resolve(release)) as judge:
        judge.environment()
        return {
            fault: [first_hit(judge, fault, start, seed) for seed in SEEDS]
            for fault, start in FAULTS[release].items()
        }


def still_shown(release: str, hits: list[tuple[str, Case]]) -> list[str]:
    with evaluator(targets.resolve(release)) as judge:
        return [fault for fault, case in hits if shows(judge, fault, case)]


def main() -> None:
    by_fix = collections.defaultdict(list)
    with ProcessPoolExecutor() as pool:
        for release, results in zip(FAULTS, pool.map(search, FAULTS), strict=True):
            for fault, tries in results.items():
                hits, median = (
                    [case for _, case in tries if case],
                    statistics.median(seconds for seconds, _ in tries),
                )
                print(
                    f"{fault} on {release}: median {median:.1f} s, found by {len(hits)} of {len(SEEDS)} seeds",
                    flush=True,
                )
                if fix := ENTRIES[fault].fixed_in:
                    by_fix[fix] += [(fault, case) for case in hits]
        for fix, left in zip(by_fix, pool.map(still_shown, by_fix, by_fix.values()), strict=True):
            print(f"{fix}: {len(left)} of {len(by_fix[fix])} cases still show their fault {left or ''}")


if __name__ == "__main__":
    main()
