"""Reads a user's git repository, and never writes to it."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import CannotTest
from . import Target

# Where the package may be. Only commits that touch it can change a verdict.
PACKAGE = ("python/sglang", "sglang")
# These would point git at another repository, as they do inside a hook.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


def git(where: Path, *words: str, check: bool = True) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _LOCATING}
    try:
        done = subprocess.run(
            ["git", "-C", str(where), *words],
            env=environment | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except FileNotFoundError:
        raise CannotTest("a git revision needs git on the PATH") from None
    if check and done.returncode:
        reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1]
        raise CannotTest(f"git {words[0]} failed: {reason}")
    return done.stdout.strip()


def repository_of(folder: Path) -> Path | None:
    found = git(folder, "rev-parse", "--absolute-git-dir", check=False)
    return Path(found) if found else None


def commit_of(folder: Path, name: str) -> str | None:
    commit = git(folder, "rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}", check=False)
    # git also prints something for a range such as a..b, and for ^a.
    return commit if re.fullmatch(r"[0-9a-f]+", commit) else None


@contextlib.contextmanager
def exported(repository: Path, commit: str) -> Iterator[Target]:
    """The commit's package, in a temporary folder. That is empty if the commit has none."""
    with tempfile.TemporaryDirectory(prefix="lora-conformance-") as folder:
        archive = Path(folder, "package.tar")
        if present := git(repository, "ls-tree", "-d", "--name-only", commit, *PACKAGE).split():
            # From the user's repository, since a partial clone fetches files as they are needed.
            git(repository, "archive", "--prefix=sglang/", f"--output={archive}", f"{commit}:{present[0]}")
            subprocess.run(["tar", "-xf", str(archive), "-C", folder], check=True)
            archive.unlink()
        yield Target(Path(folder).resolve(), None, folder)
