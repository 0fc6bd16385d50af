"""Gives a change to the `change` profile, as a pull request's job would."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lora_conformance.harness import errors, suite, targets

_LONGEST_RUN = 300


class Answer(NamedTuple):
    seconds: float
    report: dict[str, Any]

    @property
    def state(self) -> str:
        if self.report["verdict"].startswith("Not tested"):
            return "unreached"
        names = {errors.CONFORMS: "green", errors.FINDING: "red", errors.INTERRUPTED: "overdue"}
        return names.get(self.report["exit_code"], "error")

    def __str__(self) -> str:
        report, change = self.report, self.report["change"] or {"run": 0, "statements": 0}
        found = [
            f"{f['kind']} at {f['signature']}, in {f['property']}"
            for f in report["findings"]
            if not f["allowed"]
        ]
        causes = filter(None, (report["error"], *(entry["error"] for entry in report["properties"])))
        cases = sum(entry["cases"] for entry in report["properties"])
        figures = f"{self.seconds:.0f} s, {cases} cases, {change['run']} of {change['statements']} statements"
        return f"{self.state}: {figures}; {next(iter([*found, *causes]), '')[:150]}".rstrip("; ")


def ask(target: Path, base: str, flags: Sequence[str] = (), keep: Path | None = None) -> Answer:
    with tempfile.TemporaryDirectory() as scratch:
        folder, started = keep or Path(scratch), time.monotonic()
        command = suite.run_command([f"--sglang={target}", f"--base={base}", "--no-header", *flags], folder)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as run:
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(_LONGEST_RUN)
            run.terminate()
        return Answer(time.monotonic() - started, json.loads((folder / "report.json").read_bytes()))


@contextlib.contextmanager
def changed_release(sources: Mapping[str, str]) -> Iterator[Path]:
    """A copy of the pinned release, in which these files of the package have these texts."""
    root = targets.resolve(str(targets.PINNED)).root
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        left_out = shutil.ignore_patterns("_version.py", "multimodal_gen")
        package = shutil.copytree(
            root / "sglang", Path(folder, "sglang"), ignore=left_out, copy_function=os.link
        )
        for file, text in sources.items():
            (package / file).unlink()
            (package / file).write_text(text)
        yield Path(folder)
