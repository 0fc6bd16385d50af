"""Cases a second of a few properties, in this checkout and at another commit, side by side on a core each.

python benchmarks/throughput.py 4e47b92
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PROPERTIES = "test_classic_kernels or test_virtual_expert_kernels or test_dense_layers"
COMMAND = "import sys; from lora_conformance.cli.main import main; sys.exit(main())"


def install(commit: str, folder: Path) -> None:
    (package := folder / "lora_conformance").mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, check=True, capture_output=True)
    subprocess.run(["tar", "x", "-C", package], input=archive.stdout, check=True)
    # As a namespace package, it would be joined with the installed one.
    (package / "__init__.py").touch()
    (package / "conftest.py").unlink(missing_ok=True)


def start(folder: Path, core: int) -> "subprocess.Popen[bytes]":
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    flags = ["run", "--sglang=1.0.1", "--no-pinned", "-n0", "-k", PROPERTIES]
    return subprocess.Popen(
        ["taskset", "-c", str(core), sys.executable, "-c", COMMAND, *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.DEVNULL,
    )


def rates(folder: Path) -> dict[str, float]:
    report = json.loads((folder / "conformance-report/report.json").read_text())
    return {one["name"]: one["cases"] / one["seconds"] for one in report["properties"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "then"), Path(scratch, "now")
        for commit, folder in zip((parser.parse_args().commit, "HEAD"), folders, strict=True):
            install(commit, folder)
        for run in list(map(start, folders, sorted(os.sched_getaffinity(0)))):
            run.wait()
        then, now = map(rates, folders)
    for name in now:
        print(f"{name}: {then[name]:.1f} then, {now[name]:.1f} now, {now[name] / then[name]:.2f} times")


if __name__ == "__main__":
    main()
