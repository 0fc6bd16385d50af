"""`check`, as a call from a trainer's Python."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ..cases.inputs import BadInput
from . import errors

PathName = str | os.PathLike[str]


class CheckFinding(Struct, frozen=True):
    kind: str
    signature: str
    message: str
    # The id of the known finding, and what is on record for it.
    known: str | None
    summary: str | None
    workaround: str | None


class AdapterRepair(Struct, frozen=True):
    adapter: str
    out: str
    # Writes `out`.
    command: str


class CheckResult(Struct, frozen=True):
    verdict: Literal["PASS", "FAIL", "REFUSED", "COULD NOT TEST"]
    # The last line that the command prints.
    message: str
    findings: tuple[CheckFinding, ...] = ()
    # After a FAIL or a refusal: flags that have passed, and the keyword arguments in which they differ.
    passing_command: str | None = None
    passing_changes: dict[str, Any] | None = None
    # They have passed with these adapters repaired.
    repairs: tuple[AdapterRepair, ...] = ()
    untested: tuple[str, ...] = ()
    # The ids or the descriptions of what would go wrong on other paths, such as a weight update.
    warnings: tuple[str, ...] = ()
    # All that the command prints.
    output: str = ""

    def __bool__(self) -> bool:
        """So that `assert check(...)` cannot pass by mistake."""
        return self.verdict == "PASS"

    def __str__(self) -> str:
        return self.output or self.message


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise BadInput(f"an Engine's argument is a {type(value).__name__}, which has no flag; give plain values")


def _result(report: dict[str, Any], output: str) -> CheckResult:
    if not (own := report.get("check")):
        return CheckResult("COULD NOT TEST", f"COULD NOT TEST: {report['error']}", output=output)
    warnings = [f"{one['path']}: {one['known'] or one['text'][0]}" for one in own["warnings"]]
    fields = {"verdict": own["verdict_word"], "message": own["verdict"], "findings": report["findings"]}
    return msgspec.convert(own | fields | {"warnings": warnings, "output": output}, CheckResult)


def check(
    adapters: PathName | Iterable[PathName] = (),
    *,
    loading: Literal["at-start-up", "late", "as-tensors"] | None = None,
    pinned: bool = False,
    sglang: PathName | None = None,
    gpu: str = "H100",
    strict: bool = False,
    seed: int = 0,
    report_dir: PathName | None = None,
    **engine: Any,
) -> CheckResult:
    """Says whether `sglang.Engine(**engine)` will serve these adapters correctly. Raises BadInput.

    It runs in a process of its own, which leaves the caller's signals, output and GPUs alone.
    """
    arguments = json.dumps(engine, default=_as_json)
    folders = [adapters] if isinstance(adapters, str | os.PathLike) else adapters
    with tempfile.TemporaryDirectory(prefix="lora-conformance-") as scratch:
        folder = Path(report_dir or scratch)
        options = {"loading": loading, "sglang": sglang, "gpu": gpu, "seed": seed, "report-dir": folder}
        words = [f"--{name}={value}" for name, value in options.items() if value is not None]
        words += [f"--{name}" for name, is_on in (("pinned", pinned), ("strict", strict)) if is_on]
        words += [f"--adapter={os.fspath(path)}" for path in folders]
        # Other users can read a command line, and the arguments may hold a key.
        command = [
            sys.executable,
            "-P",
            "-m",
            "lora_conformance.cli.main",
            "check",
            "--engine-args=/dev/stdin",
        ]
        done = subprocess.run(
            [*command, *words], input=arguments, capture_output=True, text=True, check=False
        )
        cause = done.stderr.strip().rpartition("\n")[2].removeprefix("lora-conformance: ")
        if done.returncode == errors.BAD_USAGE:
            raise BadInput(cause)
        if done.returncode not in (errors.CONFORMS, errors.FINDING, errors.CANNOT_TEST):
            return CheckResult("COULD NOT TEST", f"COULD NOT TEST: it {errors.how_it_ended(done.returncode)}")
        path = folder / "report.json"
        return _result(json.loads(path.read_bytes()) if path.exists() else {"error": cause}, done.stdout)
