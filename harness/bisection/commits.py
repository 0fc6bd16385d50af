"""Bisects a git history. The user's repository is only read: git bisects in a scratch one that borrows its objects."""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...cases.inputs import BadInput
from ..errors import CannotTest
from ..targets import Target
from .conclusion import Conclusion
from .tester import Revision, Tester

# Where the package may be. Only commits that touch it can change a verdict.
_PACKAGE = ("python/sglang", "sglang")
# These would point git at the user's repository, as they do inside a hook.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


def _git(where: Path, *words: str, check: bool = True) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _LOCATING} | {
        "LC_ALL": "C"
    }
    try:
        done = subprocess.run(
            ["git", "-C", str(where), *words],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except FileNotFoundError:
        raise CannotTest("--repo needs git on the PATH") from None
    if check and done.returncode:
        raise CannotTest(
            f"git {words[0]} failed: {(done.stderr.strip().splitlines() or ['no reason given'])[-1]}"
        )
    return done.stdout.strip()


class Commits:
    def __init__(self, repository: Path, good: str, bad: str) -> None:
        found = _git(repository, "rev-parse", "--absolute-git-dir", check=False)
        if not found:
            raise BadInput(f"--repo {repository} is not a git repository")
        self._repository = Path(found)
        self.good, self.bad = (self._revision(self._resolve(repository, name), name) for name in (good, bad))

    @staticmethod
    def _resolve(repository: Path, name: str) -> str:
        commit = _git(
            repository, "rev-parse", "--verify", "-q", "--end-of-options", f"{name}^{{commit}}", check=False
        )
        # git also prints something for a range such as a..b, and for ^a.
        if not re.fullmatch(r"[0-9a-f]+", commit):
            hint = "; give each end of a range its own flag" if ".." in name else ""
            raise BadInput(f"{repository} has no revision {name!r}{hint}")
        return commit

    def _show(self, commit: str, placeholder: str) -> str:
        return _git(self._repository, "show", "-s", "--no-show-signature", f"--format={placeholder}", commit)

    def _revision(self, commit: str, name: str = "") -> Revision:
        label = f"{commit[:10]} {self._show(commit, '%s')}" + (
            f" ({name})" if not commit.startswith(name) else ""
        )
        return Revision(commit, label, lambda: self._exported(commit))

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        shared = self._repository / _git(self._repository, "rev-parse", "--git-common-dir")
        with tempfile.TemporaryDirectory(prefix="lora-conformance-") as folder:
            hashing = _git(self._repository, "rev-parse", "--show-object-format")
            _git(Path(folder), "init", "-q", "--template=", f"--object-format={hashing}")
            Path(folder, ".git/objects/info/alternates").write_text(f"{shared.resolve() / 'objects'}\n")
            if (shared / "shallow").exists():
                shutil.copy(shared / "shallow", Path(folder, ".git"))
            yield Path(folder)

    @contextlib.contextmanager
    def _exported(self, commit: str) -> Iterator[Target]:
        with tempfile.TemporaryDirectory(prefix="lora-conformance-") as folder:
            root, archive = Path(folder).resolve(), Path(folder, "package.tar")
            if present := _git(self._repository, "ls-tree", "-d", "--name-only", commit, *_PACKAGE).split():
                # From the user's repository, since a partial clone fetches files as they are needed.
                _git(
                    self._repository,
                    "archive",
                    "--prefix=sglang/",
                    f"--output={archive}",
                    f"{commit}:{present[0]}",
                )
                subprocess.run(["tar", "-xf", str(archive), "-C", folder], check=True)
            yield Target(root, None, folder)

    def _ends(self, tester: Tester) -> tuple[str, str, bool]:
        """The old end, the new end, and whether the fault is at the old one."""
        good, bad = self.good.id, self.bad.id
        fork = _git(self._repository, "merge-base", good, bad, check=False)
        if not fork:
            raise BadInput("the two revisions share no history; if this is a shallow clone, deepen it")
        # Release tags sit on side branches. The fork point says which of the two branches changed.
        state = tester(self._revision(fork)).state
        if state == "skip":
            is_fix = int(self._show(bad, "%ct")) < int(self._show(good, "%ct"))
            return (bad, good, True) if is_fix else (good, bad, False)
        return (fork, good, True) if state == "bad" else (fork, bad, False)

    def _bisect(self, scratch: Path, tester: Tester, old: str, new: str, is_fix: bool) -> list[str]:
        terms = {"bad": "old" if is_fix else "new", "good": "new" if is_fix else "old", "skip": "skip"}
        start = ("start", "--no-checkout", "--term-old=old", "--term-new=new", new, old, "--", *_PACKAGE)
        said = _git(scratch, "bisect", *start, check=False)
        while not (found := re.search(r"^([0-9a-f]{40,}) is the first", said, re.MULTILINE)):
            if "could be any of" in said:
                listed = set(re.findall(r"^[0-9a-f]{40,}$", said, re.MULTILINE))
                return [
                    c
                    for c in _git(scratch, "rev-list", "--reverse", "--topo-order", new, f"^{old}").split()
                    if c in listed
                ]
            if "Bisecting:" not in said:
                raise CannotTest(f"git cannot bisect between these revisions: {said or 'no reason given'}")
            commit, left = _git(scratch, "rev-parse", "BISECT_HEAD"), re.search(r"Bisecting: (\d+)", said)
            answer = tester(self._revision(commit), left and 2 * int(left[1]) + 2)
            said = _git(scratch, "bisect", terms[answer.state], commit, check=False)
        return [found[1]]

    def search(self, tester: Tester) -> Conclusion:
        old, new, is_fix = self._ends(tester)
        with self._scratch() as scratch:
            # git bisect wants a HEAD to come back to.
            _git(scratch, "update-ref", "HEAD", new)
            commits = self._bisect(scratch, tester, old, new, is_fix)
        files = _git(self._repository, "diff", "--name-only", "-z", f"{commits[0]}^", commits[0], check=False)
        return Conclusion(
            is_fix, [self._revision(commit) for commit in commits], files.strip("\0").split("\0")
        )
