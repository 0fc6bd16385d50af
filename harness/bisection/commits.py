"""Bisects a git history. The user's repository is only read: git bisects in a scratch one that borrows its objects."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...cases.inputs import BadInput
from ..errors import CannotTest
from ..targets.git import PACKAGE, commit_of, exported, git, repository_of
from .tester import Conclusion, Revision, Tester


class Commits:
    def __init__(self, repository: Path, good: str, bad: str) -> None:
        found = repository_of(repository)
        if not found:
            raise BadInput(f"--repo {repository} is not a git repository")
        self._repository = found
        self.good, self.bad = (self._revision(self._resolve(repository, name), name) for name in (good, bad))

    @staticmethod
    def _resolve(repository: Path, name: str) -> str:
        commit = commit_of(repository, name)
        if commit is None:
            hint = "; give each end of a range its own flag" if ".." in name else ""
            raise BadInput(f"{repository} has no revision {name!r}{hint}")
        return commit

    def _show(self, commit: str, placeholder: str) -> str:
        return git(self._repository, "show", "-s", "--no-show-signature", f"--format={placeholder}", commit)

    def _revision(self, commit: str, name: str = "") -> Revision:
        label = f"{commit[:10]} {self._show(commit, '%s')}" + (
            f" ({name})" if not commit.startswith(name) else ""
        )
        return Revision(commit, label, lambda: exported(self._repository, commit))

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        shared = self._repository / git(self._repository, "rev-parse", "--git-common-dir")
        with tempfile.TemporaryDirectory(prefix="lora-conformance-") as folder:
            hashing = git(self._repository, "rev-parse", "--show-object-format")
            git(Path(folder), "init", "-q", "--template=", f"--object-format={hashing}")
            Path(folder, ".git/objects/info/alternates").write_text(f"{shared.resolve() / 'objects'}\n")
            if (shared / "shallow").exists():
                shutil.copy(shared / "shallow", Path(folder, ".git"))
            yield Path(folder)

    def _ends(self, tester: Tester) -> tuple[str, str, bool]:
        """The old end, the new end, and whether the fault is at the old one."""
        good, bad = self.good.id, self.bad.id
        fork = git(self._repository, "merge-base", good, bad, check=False)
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
        start = ("start", "--no-checkout", "--term-old=old", "--term-new=new", new, old, "--", *PACKAGE)
        said = git(scratch, "bisect", *start, check=False)
        while not (found := re.search(r"^([0-9a-f]{40,}) is the first", said, re.MULTILINE)):
            if "could be any of" in said:
                listed = set(re.findall(r"^[0-9a-f]{40,}$", said, re.MULTILINE))
                return [
                    c
                    for c in git(scratch, "rev-list", "--reverse", "--topo-order", new, f"^{old}").split()
                    if c in listed
                ]
            if "Bisecting:" not in said:
                raise CannotTest(f"git cannot bisect between these revisions: {said or 'no reason given'}")
            commit, left = git(scratch, "rev-parse", "BISECT_HEAD"), re.search(r"Bisecting: (\d+)", said)
            answer = tester(self._revision(commit), left and 2 * int(left[1]) + 2)
            said = git(scratch, "bisect", terms[answer.state], commit, check=False)
        return [found[1]]

    def search(self, tester: Tester) -> Conclusion:
        old, new, is_fix = self._ends(tester)
        with self._scratch() as scratch:
            # git bisect wants a HEAD to come back to.
            git(scratch, "update-ref", "HEAD", new)
            commits = self._bisect(scratch, tester, old, new, is_fix)
        files = git(self._repository, "diff", "--name-only", "-z", f"{commits[0]}^", commits[0], check=False)
        return Conclusion(
            is_fix, [self._revision(commit) for commit in commits], files.strip("\0").split("\0")
        )
