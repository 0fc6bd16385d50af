"""How long a whole `ci` run, with no pinned cases, takes from its start to report each fault on record.

python benchmarks/detection.py 1.0.1 0.5.20
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from packaging.version import Version

from lora_conformance.harness import known, suite, targets


def first_reports(release: str, seed: int) -> tuple[dict[str, float], float]:
    """By id, the second at which the report first had it. Also how long the run took."""
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--sglang={release}", "--base=none", "--no-pinned", f"--seed={seed}"]
        started = time.monotonic()
        run = subprocess.Popen(suite.run_command(flags, Path(folder)), stdout=subprocess.DEVNULL)
        while run.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(1)
            with contextlib.suppress(FileNotFoundError):
                for finding in json.loads(Path(folder, "report.json").read_text())["findings"]:
                    seconds.setdefault(finding["known"], time.monotonic() - started)
    return {name: when for name, when in seconds.items() if name}, time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for release in arguments.releases:
        targets.resolve(release)
        version, (seconds, whole) = Version(release), first_reports(release, arguments.seed)
        due = {e.id for e in known.load().entries if e.applies_to(version) and e.has_appeared_by(version)}
        for name, when in seconds.items():
            print(f"{release}: {name} after {when:.0f} s")
        print(
            f"{release}: {len(seconds)} of {len(due)} in {whole:.0f} s,",
            f"{sum(when <= 60 for when in seconds.values())} in the first minute,",
            f"median {statistics.median(seconds.values()):.0f} s; missed: {', '.join(sorted(due - {*seconds}))}",
            flush=True,
        )


if __name__ == "__main__":
    main()
