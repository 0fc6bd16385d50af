"""Whether the case that a run saves for a fixed fault bisects to the release on record.

python benchmarks/bisects.py 0.5.11 0.5.10 0.5.13 0.5.17 -- --profile smoke
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lora_conformance.harness import known, suite, targets

COMMAND = Path(sys.executable).with_name("lora-conformance")


def saved_cases(release: str, flags: list[str], folder: Path) -> dict[str, Path]:
    """By id, the case of the finding that the report has first."""
    findings = suite.report_of([f"--sglang={release}", "--base=none", *flags], folder)["findings"]
    return {finding["known"]: folder / finding["case"] for finding in reversed(findings)}


def answer_of_bisect(release: str, case: Path) -> str:
    command = [COMMAND, "bisect", f"--bad={release}", f"--good={targets.PINNED}", f"--case={case}"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return f"exit {done.returncode}, {done.stdout.splitlines()[-1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    releases, flags = parser.parse_args(sys.argv[1:cut]).releases, sys.argv[cut + 1 :]
    fixes = {entry.id: entry.fixed_in for entry in known.load().entries if entry.fixed_in}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        for release in releases:
            cases = saved_cases(release, flags, Path(folder, release))
            names = sorted(cases.keys() & fixes.keys())
            answers = pool.map(answer_of_bisect, [release] * len(names), [cases[name] for name in names])
            for name, answer in zip(names, answers, strict=True):
                print(f"{name}, saved on {release}, fixed in {fixes.pop(name)}: {answer}", flush=True)
    print(f"No case was saved for: {', '.join(fixes)}")


if __name__ == "__main__":
    main()
