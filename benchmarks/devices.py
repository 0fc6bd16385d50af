"""Compares the GPU with the interpreter on exact-tier cases, and times a warm GPU worker.

Recording and comparing may run on different machines:

    python benchmarks/devices.py record outputs.json --sglang 0.5.17
    python benchmarks/devices.py compare outputs.json --sglang 0.5.17
    python benchmarks/devices.py speed --sglang 0.5.17
"""

import argparse
import collections
import hashlib
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import ci_cases
import msgspec

from lora_conformance.cases.types import Case, MappingCase, ServingCase
from lora_conformance.harness import targets
from lora_conformance.harness.evaluate import Evaluator, evaluator, judge
from lora_conformance.reference import expected
from lora_conformance.strategies import space

SHARES = {
    "mapping/the_triton": 300,
    "moe_kernels/classic": 200,
    "moe_kernels/virtual": 200,
    "layers/dense": 250,
    "layers/embeddings": 50,
}
TIMED = ("mapping/the_triton", "moe_kernels/each_hook", "moe_kernels/classic", "layers/dense")


class Record(msgspec.Struct):
    group: str
    case: Case
    verdict: list[str]
    outputs: str


def is_exact(case: Case) -> bool:
    if isinstance(case, MappingCase):
        # A position that no segment covers holds whatever the allocator left there.
        return not any(step.foreign for step in case.steps)
    assert isinstance(case, ServingCase)
    # Reading past the last expert is undefined, so no two devices need agree on it.
    defined = not case.model.fused_shared_expert
    return defined and case.tier == "exact" and not any(one.bound.any() for _, one in expected.outputs(case))


def exact_cases() -> Iterator[tuple[str, Case]]:
    space.use(space.FEW_SPECIALISATIONS)
    for name, cases in ci_cases.by_property(seed=0, scale=2):
        for group in filter(name.startswith, SHARES):
            yield from ((group, case) for case in itertools.islice(filter(is_exact, cases), SHARES[group]))


def run(worker: Evaluator, group: str, case: Case) -> Record:
    seen, digest = worker.observe(case), hashlib.sha256()
    outcome = judge(case, seen)
    for spot in sorted(seen.tensors, key=str):
        # Adding zero turns -0 into 0.
        digest.update(str(spot).encode() + (seen.tensors[spot] + 0).tobytes())
    verdict = [outcome.verdict, *sorted({" at ".join(found.key) for found in outcome.failures})]
    return Record(group, case, verdict, digest.hexdigest()[:16])


def compare(worker: Evaluator, records: list[Record]) -> None:
    tally = collections.Counter[str]()
    for record in records:
        found = run(worker, record.group, record.case)
        tally["equal" if found == record else "different"] += 1
        if found != record:
            print(f"differs: {record.verdict} on the interpreter, {found.verdict} here")
            print(msgspec.json.encode(record.case).decode())
    print(
        worker.environment(),
        dict(tally),
        collections.Counter(record.verdict[0] for record in records),
        flush=True,
    )


def is_small(case: Case) -> bool:
    """Within one tile of tokens."""
    return isinstance(case, MappingCase) or (
        case.model.experts <= 4 and all(batch.tokens <= 16 for batch in case.batches)
    )


def speed(worker: Evaluator) -> None:
    """From the case to its verdict, with the reference. The first pass compiles."""
    space.use(space.FEW_SPECIALISATIONS)
    for name, drawn in ci_cases.by_property(seed=0):
        if name.startswith(TIMED):
            cases = list(itertools.islice(filter(is_small, drawn), 100))
            for _ in range(2):
                started = time.perf_counter()
                launching = sum(bool(worker.evaluate(case).launches) for case in cases)
            rate = len(cases) / (time.perf_counter() - started)
            print(
                f"{name}: {rate:.0f} cases a second; {launching} of {len(cases)} launch kernels", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("record", "compare", "speed"))
    parser.add_argument("file", type=Path, nargs="?", default=Path("outputs.json"))
    parser.add_argument("--sglang")
    arguments = parser.parse_args()
    with evaluator(
        targets.resolve(arguments.sglang), "cpu" if arguments.step == "record" else "cuda"
    ) as worker:
        if arguments.step == "record":
            arguments.file.write_bytes(msgspec.json.encode([run(worker, *drawn) for drawn in exact_cases()]))
        elif arguments.step == "speed":
            speed(worker)
        else:
            compare(worker, msgspec.json.decode(arguments.file.read_bytes(), type=list[Record]))


if __name__ == "__main__":
    main()
