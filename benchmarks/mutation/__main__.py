"""Measures how many faults, derived by rule from SGLang's source, the ci profile catches.

    cd benchmarks && python -m mutation --seed 1 --size 120

The state folder holds the trace and every result, so an interrupted run resumes. Delete it after changing
a strategy. A mutant gets only so many seconds of the cases that reach it, so the rate is a lower bound. With a
larger --seconds, a second run takes up only the survivors that ran out of time.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import json
import multiprocessing
import pickle
import re
import tempfile
import time
import tomllib
from pathlib import Path

from lora_conformance.cases.refusals import may_be_refused
from lora_conformance.fixtures.conforms import by_layout
from lora_conformance.harness import known, targets
from lora_conformance.harness.evaluate import Evaluator
from lora_conformance.harness.workers import pool
from lora_conformance.harness.workers.launcher import fork_server
from lora_conformance.harness.workers.messages import Hello

from . import mutants, reach, scope

EQUIVALENT = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text())


def in_turns(cases: list[reach.Baseline]) -> list[reach.Baseline]:
    """Each property in turn, so that none uses up the time. Starting ranks is slow, so those come in layouts."""
    by_property = collections.defaultdict(list)
    for one in cases:
        by_property[one.property].append(one)
    clock = [
        zip(itertools.accumulate(one.seconds for one in own), own, strict=True)
        for own in by_property.values()
    ]
    ranked = sorted(
        itertools.chain(*clock), key=lambda pair: (pair[0] // 1, by_layout(pair[1].case), pair[0])
    )
    return [one for _, one in ranked]


class Trial:
    def __init__(self, target: targets.Target, home: Path, reached: reach.Reach, seconds: float) -> None:
        self.target, self.home, self.reached, self.seconds = target, home, reached, seconds
        self.known = known.load()

    def _hit(self, judge: Evaluator, before: reach.Baseline) -> str | None:
        outcome = judge.evaluate(before.case)
        for found in outcome.failures:
            if found.key not in before.faults and not self.known.first_id(
                before.case, found, self.target.version
            ):
                return f"caught: {before.property}: {found.kind} at {found.signature}"
        red = outcome.verdict == "error" or (outcome.verdict == "refused" and not may_be_refused(before.case))
        return f"stops the run: {outcome.reason[:100]}" if red and outcome.verdict != before.verdict else None

    def __call__(self, mutant: mutants.Mutant) -> str:
        reaching = set().union(
            *(self.reached.lines.get((str(mutant.path), line), ()) for line in mutant.lines)
        )
        cases = in_turns([one for name, one in self.reached.cases.items() if name in reaching])
        with tempfile.NamedTemporaryFile("w") as copy:
            copy.write(mutant.source())
            copy.flush()
            hello = Hello(
                prelude=(reach.IN_WORKER, "mutate", str(mutant.path), copy.name, str(mutant.node.lineno))
            )
            deadline = time.monotonic() + self.seconds
            with contextlib.closing(Evaluator(self.target, "cpu", self.home, hello=hello)) as judge:
                for count, before in enumerate(cases):
                    if time.monotonic() > deadline:
                        return f"survived: {count} of {len(cases)} cases in {self.seconds:g} s"
                    if hit := self._hit(judge, before):
                        return hit
        return f"survived: all {len(cases)} cases" if cases else "survived: not reached"


def sample(root: Path, seed: int, size: int, wanted: str) -> list[mutants.Mutant]:
    population = []
    for path in scope.mutated_files(root):
        lines = scope.counted_lines(path, root) - scope.hardware_lines(path)
        population += [one for one in mutants.of_file(path, root) if one.node.lineno in lines]
    population = [one for one in population if re.search(wanted, one.id)]
    print(f"{len(population)} mutants on lines that can run on a CPU")
    return sorted(population, key=lambda one: hashlib.sha256(f"{seed}/{one.id}".encode()).digest())[:size]


def is_settled(mutant: mutants.Mutant, results: dict[str, str], seconds: float) -> bool:
    """A survivor that ran out of time gets another go if there is more time now."""
    cut_short = re.search(r"cases in ([\d.]+) s$", results.get(mutant.id, ""))
    return mutant.id in results and not (
        cut_short and float(cut_short[1]) < seconds and mutant.id not in EQUIVALENT
    )


def summarize(chosen: list[mutants.Mutant], results: dict[str, str]) -> None:
    tally = collections.Counter[str]()
    for mutant in chosen:
        state = results[mutant.id].partition(":")[0]
        state = "equivalent" if state == "survived" and mutant.id in EQUIVALENT else state
        tally[state] += 1
        if state == "caught" and mutant.id in EQUIVALENT:
            print(f"{mutant.id} is listed as changing nothing, and was {results[mutant.id]}")
        if state in ("survived", "stops the run"):
            print(f"{mutant.id}  {results[mutant.id]}")
    counted, caught = len(chosen) - tally["equivalent"], tally["caught"]
    print(f"{dict(tally)}: {caught} of {counted} are caught, {caught / counted:.1%},", end=" ")
    print(f"and {tally['stops the run']} more stop the run with an error")


def _try(index: int) -> tuple[str, str]:
    return _waiting[index].id, _trial(_waiting[index])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang", default=str(targets.PINNED))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=120)
    parser.add_argument("--seconds", type=float, default=20, help="for each mutant")
    parser.add_argument("-k", default="", help="a regular expression for the mutants' ids")
    parser.add_argument("--jobs", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--state", type=Path, default=Path("../build/mutation"))
    arguments = parser.parse_args()
    target, log, trace = (
        targets.resolve(arguments.sglang),
        arguments.state / "results.jsonl",
        arguments.state / "trace.pickle",
    )
    # A fault can make a grid of billions of programs. A run would call that a hang too, only later.
    pool.MOST_CPU_SECONDS = 90.0
    arguments.state.mkdir(parents=True, exist_ok=True)
    with fork_server(target.root, "cpu") as home, log.open("a+") as results_file:
        if not trace.exists():
            trace.write_bytes(pickle.dumps(reach.record(target, home, arguments.jobs)))
        reached = pickle.loads(trace.read_bytes())
        reach.show_coverage(reached, target.root)
        results = dict(map(json.loads, log.read_text().splitlines()))
        chosen = sample(target.root, arguments.seed, arguments.size, arguments.k)
        # The pool's processes are forked, and so inherit these two.
        _trial, _waiting = (
            Trial(target, home, reached, arguments.seconds),
            [one for one in chosen if not is_settled(one, results, arguments.seconds)],
        )
        with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
            for name, result in pool.imap_unordered(_try, range(len(_waiting))):
                results[name] = result
                print(json.dumps([name, result]), file=results_file, flush=True)
    summarize(chosen, results)
