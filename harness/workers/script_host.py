"""The process in which `lora-conformance python` runs a script."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import errors
from ..targets import cache
from .launcher import environment_for, new_home


def run(root: Path, device: str, words: Sequence[str]) -> int:
    """Returns the script's exit code, as a shell would give it."""
    home = new_home()
    # The script may want a model from the hub.
    environment = environment_for(device, home) | {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")}
    arguments = map(str, (root, device, home, cache.folder("bytecode")))
    try:
        command = [sys.executable, "-P", "-u", "-m", __name__, *arguments, *words]
        code = subprocess.run(command, env=environment, check=False).returncode
    finally:
        shutil.rmtree(home, ignore_errors=True)
    return 128 - code if code < 0 else code


def _host(root: str, device: str, home: str, bytecode: str, *words: str) -> None:
    try:
        from ...kernels.drivers.engine import script

        script.prepare(Path(root), device, Path(home), Path(bytecode))
    except Exception as error:
        if errors.wants_traceback(error):
            raise
        errors.complain(f"cannot prepare SGLang for the script: {errors.one_line(error)[:400]}")
        sys.exit(errors.CANNOT_TEST)
    script.run(list(words))


if __name__ == "__main__":
    _host(*sys.argv[1:])
