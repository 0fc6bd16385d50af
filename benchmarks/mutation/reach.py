"""Runs the ci profile's cases once on the unchanged target, and notes which lines each of them reaches."""

import collections
import contextlib
import functools
import multiprocessing
import pickle
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import ci_cases
import coverage

from lora_conformance.cases.files import case_id
from lora_conformance.cases.types import Case
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.targets import Target
from lora_conformance.harness.workers.messages import Hello

from . import scope

IN_WORKER = str(Path(__file__).with_name("in_worker.py"))


@dataclass(frozen=True)
class Baseline:
    property: str
    case: Case
    verdict: str
    faults: frozenset[tuple[str, str]]
    seconds: float


@dataclass
class Reach:
    cases: dict[str, Baseline] = field(default_factory=dict)
    # By file and line, the ids of the cases that run it.
    lines: dict[tuple[str, int], set[str]] = field(
        default_factory=functools.partial(collections.defaultdict, set)
    )
    arcs: dict[str, set[tuple[int, int]]] = field(
        default_factory=functools.partial(collections.defaultdict, set)
    )


def _run_property(wanted: str, target: Target, home: Path, folder: str) -> list[Baseline]:
    hello = Hello(prelude=(IN_WORKER, "trace", folder, *map(str, scope.mutated_files(target.root))))
    found = []
    with contextlib.closing(Evaluator(target, "cpu", home, hello=hello)) as judge:
        for case in dict(ci_cases.by_property(seed=0))[wanted]:
            started, outcome = time.monotonic(), judge.evaluate(case)
            faults = frozenset(one.key for one in outcome.failures)
            found.append(Baseline(wanted, case, outcome.verdict, faults, time.monotonic() - started))
    print(f"traced {wanted}: {dict(collections.Counter(one.verdict for one in found))}", flush=True)
    return found


def record(target: Target, home: Path, jobs: int) -> Reach:
    reach = Reach()
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(jobs) as pool:
        work = [(name, target, home, folder) for name, _ in ci_cases.by_property(seed=0)]
        for found in pool.starmap(_run_property, work, chunksize=1):
            reach.cases |= {case_id(one.case): one for one in found}
        for path in Path(folder).glob("*.arcs"):
            # A worker that was killed leaves half a record.
            with path.open("rb") as log, contextlib.suppress(EOFError, pickle.UnpicklingError):
                while True:
                    name, by_file = pickle.load(log)
                    for file, arcs in by_file.items():
                        reach.arcs[file].update(arcs)
                        for line in {end for _, end in arcs}:
                            reach.lines[file, line].add(name)
    return reach


def show_coverage(reach: Reach, root: Path) -> None:
    """Of the lines inside functions, since the import comes before any case."""
    tracer = coverage.Coverage(data_file=None, branch=True, config_file=False)
    tracer.get_data().add_arcs(reach.arcs)
    totals: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for path in scope.mutated_files(root):
        _, statements, _, missing, _ = tracer.analysis2(str(path))
        inside = scope.counted_lines(path, root) & set(statements)
        branches = [counts for line, counts in tracer.branch_stats(str(path)).items() if line in inside]
        counts = {
            "lines": len(inside),
            "run": len(inside - set(missing)),
            "hardware": len(inside & scope.hardware_lines(path)),
            "exits": sum(exits for exits, _ in branches),
            "taken": sum(taken for _, taken in branches),
        }
        for name in (str(path.relative_to(root / "sglang")), "~ all files"):
            totals[name].update(counts)
    for name, n in sorted(totals.items()):
        lines, branches_taken = n["run"] / max(n["lines"], 1), n["taken"] / max(n["exits"], 1)
        print(
            f"{lines:6.1%} of {n['lines']:5} lines, {branches_taken:6.1%} of {n['exits']:5} branches,",
            f"{n['hardware']:4} lines need hardware  {name}",
        )
