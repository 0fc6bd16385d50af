"""Times the `change` profile's verdicts.

python benchmarks/changes.py                          # three harmless changes to the pinned release
python benchmarks/changes.py REPOSITORY COMMIT...     # real commits, each against its parent
"""

import sys
from pathlib import Path

from pull_requests import ask, changed_release

from lora_conformance.harness import targets
from lora_conformance.harness.targets import git

# A file, and a line that goes ahead of the first that starts with the words before it.
HARMLESS = {
    "nothing that runs": ("srt/lora/layers.py", "class BaseLayerWithLoRA", "# A comment."),
    "code that no case enters": (
        "srt/function_call/utils.py",
        "def _is_complete_json",
        "def unused(): return 1",
    ),
    "anything else": (
        "srt/lora/lora_manager.py",
        "        active_lora_ids = set(",
        "        _ = forward_batch",
    ),
}


def time_harmless_changes() -> None:
    package = targets.resolve(str(targets.PINNED)).root / "sglang"
    for name, (file, start, line) in HARMLESS.items():
        text = (package / file).read_text().replace(f"\n{start}", f"\n{line}\n{start}", 1)
        with changed_release({file: text}) as tree:
            print(f"{name}: {ask(tree, str(targets.PINNED))}", flush=True)


def try_commits(repository: Path, commits: list[str]) -> None:
    for commit in commits:
        with git.exported(repository, commit) as target, git.exported(repository, f"{commit}^") as parent:
            answer = ask(target.root, str(parent.root), keep=Path("build/changes", commit))
        print(f"{commit}: {answer}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        try_commits(Path(sys.argv[1]), sys.argv[2:])
    else:
        time_harmless_changes()
