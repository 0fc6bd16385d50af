"""Measures how many faults, derived by rule from SGLang's source, the `change` profile catches.

    cd benchmarks && python -m mutation --seed 1 --size 100

Each is a pull request of its own against the pinned release, which stops at its first finding.
"""

import argparse
import collections
import hashlib
import re
import statistics
import tomllib
from pathlib import Path

from pull_requests import Answer, ask, changed_release

from lora_conformance.harness import targets

from . import mutants, scope

EQUIVALENT = tomllib.loads(Path(__file__).with_name("equivalent.toml").read_text())


def sample(root: Path, seed: int, size: int, wanted: str) -> list[mutants.Mutant]:
    population = []
    for path in scope.mutated_files(root):
        lines = scope.counted_lines(path, root) - scope.hardware_lines(path)
        population += [one for one in mutants.of_file(path, root) if one.node.lineno in lines]
    population = [one for one in population if re.search(wanted, one.id)]
    print(f"{len(population)} mutants on lines that can run on a CPU")
    return sorted(population, key=lambda one: hashlib.sha256(f"{seed}/{one.id}".encode()).digest())[:size]


def summarize(answers: dict[str, Answer]) -> None:
    counted = {name: answer for name, answer in answers.items() if name not in EQUIVALENT}
    for name in answers.keys() - counted.keys():
        if answers[name].state == "red":
            print(f"{name} is listed as changing nothing, and was caught")
    tally = collections.Counter(answer.state for answer in counted.values())
    print(f"{dict(tally)}, and {len(answers) - len(counted)} that change nothing")
    print(f"{tally['red']} of {len(counted)} are caught, or {tally['red'] / len(counted):.1%}")
    if caught := [answer.seconds for answer in counted.values() if answer.state == "red"]:
        print(f"the median catch took {statistics.median(caught):.0f} s")
    print(f"all took {sum(answer.seconds for answer in answers.values()) / 60:.0f} minutes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--size", type=int, default=100)
    parser.add_argument("--minutes", default="3", help="for each mutant")
    parser.add_argument("-k", default="", help="a regular expression for the mutants' ids")
    arguments = parser.parse_args()
    root, answers = targets.resolve(str(targets.PINNED)).root, {}
    for mutant in sample(root, arguments.seed, arguments.size, arguments.k):
        with changed_release({str(mutant.path.relative_to(root / "sglang")): mutant.source()}) as tree:
            answers[mutant.id] = ask(tree, str(targets.PINNED), ["-x", f"--minutes={arguments.minutes}"])
        print(f"{mutant.id}  {answers[mutant.id]}", flush=True)
    summarize(answers)


if __name__ == "__main__":
    main()
