"""Times whole runs, and measures the memory of all their processes together.

python benchmarks/profiles.py                       # smoke and ci
python benchmarks/profiles.py -- --seed 3           # one run with these flags
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from lora_conformance.harness import suite

DEFAULT_RUNS = (
    ("--profile", "smoke"),
    ("--base", "none"),
)


def shared_out_bytes(process: psutil.Process) -> int:
    """A page that forked workers share counts once."""
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def measure(flags: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = suite.run_command(["--sglang=1.0.1", *flags], Path(folder))
        started, peak = time.monotonic(), 0
        run = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(map(shared_out_bytes, (run, *run.children(recursive=True)))))
                run.wait(4)
        seconds = time.monotonic() - started
        kept = flags[flags.index("--report-dir") + 1] if "--report-dir" in flags else folder
        report = json.loads(Path(kept, "report.json").read_text())
    cases, kernel_cases = (
        sum(entry[name] for entry in report["properties"]) for name in ("cases", "kernel_cases")
    )
    known = len({finding["known"] for finding in report["findings"] if finding["known"]})
    figures = (
        f"{seconds:.0f} s, {peak / 1e9:.1f} GB, {cases} cases, {kernel_cases} with kernels, {known} known"
    )
    print(f"{' '.join(flags)}: exit {run.wait()}, {figures}", flush=True)


if __name__ == "__main__":
    for flags in [tuple(sys.argv[2:])] if sys.argv[1:2] == ["--"] else DEFAULT_RUNS:
        measure(flags)
