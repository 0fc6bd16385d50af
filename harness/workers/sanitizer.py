"""Runs the workers under NVIDIA's compute-sanitizer, and reads what it saw."""

import contextlib
import re
import shutil
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...cases.observations import Locus
from ..errors import CannotTest
from ..failures import Failure, Outcome

_ACCESS = re.compile(r"=+ (Invalid \S+ \w+ of size \d+[^\n]*)\n=+ +at (\w+)([^\n]*)")


@dataclass(frozen=True)
class Watch:
    launcher: tuple[str, ...] = ()
    logs: Path | None = None

    def added_to(self, outcome: Outcome) -> Outcome:
        if self.logs is None:
            return outcome
        text = "".join(path.read_text(errors="replace") for path in sorted(self.logs.iterdir()))
        if access := _ACCESS.search(text):
            message = f"compute-sanitizer: {access[1]} at {access[2]}{access[3]}"
            # The sanitizer ends the process at the access, which is no second fault.
            others = [found for found in outcome.failures if found.locus.exit_code != -signal.SIGABRT]
            outcome.failures = [
                Failure("out-of-bounds", Locus(kernel=access[2]), message, trace=text[:8000]),
                *others,
            ]
            outcome.verdict = "finding"
        elif failure := re.search(r"=+ (?:Internal Sanitizer )?Error: (.*)", text):
            raise CannotTest(f"compute-sanitizer cannot watch this GPU: {failure[1]}")
        return outcome


@contextlib.contextmanager
def watching(wanted: bool) -> Iterator[Watch]:
    if not wanted:
        yield Watch()
        return
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None:
        raise CannotTest("--sanitize needs compute-sanitizer, from the CUDA toolkit, on the PATH")
    with tempfile.TemporaryDirectory(prefix="lora-conformance-") as logs:
        # torch's allocator would hide an overrun inside one of its large blocks.
        uncached = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")
        options = (
            "--target-processes=all",
            "--report-api-errors=no",
            "--print-limit=4",
            f"--log-file={logs}/%p",
        )
        yield Watch((*uncached, program, *options), Path(logs))
