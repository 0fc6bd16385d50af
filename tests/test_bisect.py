"""Bisects a repository that the test builds, with a broken import and an unrelated fault on the way."""

import pytest
from changed_trees import git
from packaging.version import Version

from lora_conformance.cases import files
from lora_conformance.cases.types import Adapter, Batch, ServingCase
from lora_conformance.harness.bisection.commits import Commits
from lora_conformance.harness.bisection.releases import Releases
from lora_conformance.harness.bisection.tester import Mark, Tester
from lora_conformance.harness.targets import cache

LAYERS = "python/sglang/srt/lora/layers.py"
WRONG = """
_stock = RowParallelLinearWithLoRA.forward
RowParallelLinearWithLoRA.forward = lambda *a: (_stock(*a)[0] + 1,)
"""
CRASH = "\nRowParallelLinearWithLoRA.forward = lambda *a: {}[0]\n"


def commit(repository, subject, text):
    (repository / LAYERS).write_text(f"{text}\n# {subject}\n")
    git(repository, "add", "-A")
    git(repository, "commit", "-qm", subject)
    git(repository, "tag", subject)


def test_the_commit_is_found_past_two_that_must_be_skipped(copy_sglang, command, tmp_path):
    repository = tmp_path / "a repo"
    clean = copy_sglang(repository / "python").joinpath("sglang/srt/lora/layers.py").read_text()
    git(repository, "init", "-q")
    history = {"start": "", "no-import": "import (", "crash": CRASH, "mended": "", "culprit": WRONG}
    for subject, addition in history.items():
        commit(repository, subject, clean + addition)
    (repository / LAYERS).write_text("work in progress")
    before = (git(repository, "status", "--porcelain"), git(repository, "for-each-ref"))
    case = ServingCase("layers", adapters=(Adapter(targets=("o_proj",)),), steps=(Batch(),))
    (tmp_path / "case.json").write_bytes(files.dumps(case))
    done = command(
        "bisect", "--repo", repository, "--good", "start", "--bad", "culprit", "--case", "case.json"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(
        f"  {LAYERS}\nbroken by commit {git(repository, 'rev-parse', 'culprit')} culprit\n"
    )
    assert "fails in another way: crash" in done.stdout
    assert (git(repository, "status", "--porcelain"), git(repository, "for-each-ref")) == before
    assert (repository / LAYERS).read_text() == "work in progress"
    ends = command(
        "bisect", "--repo", repository, "--good", "no-import", "--bad", "culprit", "--case", "case.json"
    )
    assert ends.returncode == 125
    assert "cannot use the good end: could not test: cannot import SGLang" in ends.stderr


@pytest.fixture
def side_branches(tmp_path):
    """Each release tag sits on its own branch, as SGLang's do. The file says what a probe would find."""
    (tmp_path / LAYERS).parent.mkdir(parents=True)
    git(tmp_path, "init", "-q", "-b", "main")
    commit(tmp_path, "fork", "bad")
    git(tmp_path, "checkout", "-qb", "old")
    commit(tmp_path, "v1", "bad")
    git(tmp_path, "checkout", "-q", "main")
    for subject, state in {
        "m1": "bad",
        "m2": "skip",
        "m3": "bad",
        "fix": "good",
        "m5": "good",
        "hidden": "skip",
        "break": "bad",
    }.items():
        commit(tmp_path, subject, state)
    git(tmp_path, "checkout", "-qb", "new", "m5")
    commit(tmp_path, "v2", "good")
    return tmp_path


def reading_the_file(revision, left=None):
    with revision.checked_out() as target:
        return Mark((target.root / "sglang/srt/lora/layers.py").read_text().split()[0])


def subjects(conclusion):
    return [revision.label.split()[1] for revision in conclusion.candidates]


def test_a_fix_is_found_between_tags_on_side_branches(side_branches):
    conclusion = Commits(side_branches, good="v2", bad="v1").search(reading_the_file)
    assert conclusion.is_fix is True
    assert subjects(conclusion) == ["fix"]
    assert conclusion.files == [LAYERS]


def test_a_skip_next_to_the_change_leaves_a_range(side_branches):
    conclusion = Commits(side_branches, good="v2", bad="break").search(reading_the_file)
    assert conclusion.is_fix is False
    assert subjects(conclusion) == ["hidden", "break"]


@pytest.mark.parametrize(
    ("states", "named"), [("bbbggg", ["1.3"]), ("bsbgsg", ["1.3"]), ("bbssgg", ["1.2", "1.3", "1.4"])]
)
def test_releases_are_bisected_around_skips(monkeypatch, states, named):
    monkeypatch.setattr(cache, "published_releases", lambda: [Version(f"1.{n}") for n in range(6)])
    answers = {
        f"1.{n}": Mark({"b": "bad", "g": "good", "s": "skip"}[state]) for n, state in enumerate(states)
    }
    conclusion = Releases(good="1.5", bad="1.0").search(lambda revision, left: answers[revision.id])
    assert conclusion.is_fix is True
    assert [revision.id for revision in conclusion.candidates] == named


def test_an_interrupted_search_does_not_test_a_revision_twice(side_branches, monkeypatch, pinned_case):
    monkeypatch.setenv("LORA_CONFORMANCE_CACHE", str(side_branches / "cache"))
    revision, first = Commits(side_branches, good="v2", bad="v1").bad, Tester("a question", print)
    first.progress.case, first.progress.fault = pinned_case("gated-virtual"), ("wrong-value", "experts")
    first.note(revision, Mark("bad"))
    # Testing it again would give a skip, since this repository holds no SGLang.
    assert Tester("a question", print)(revision) == Mark("bad")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--repo", ".", "--good", "v1", "--bad", "old"), "the same revision"),
        (("--repo", ".", "--good", "nope", "--bad", "v1"), "no revision 'nope'"),
        (("--repo", ".", "--good", "fork..v1", "--bad", "v2"), "no revision 'fork..v1'"),
        (("--repo", ".", "--good", "^v1", "--bad", "v2"), "no revision '^v1'"),
        (("--good", "main", "--bad", "1.0.1"), "give --repo"),
    ],
)
def test_bad_ends_get_one_line(side_branches, one_line_error, words, cause):
    code, line = one_line_error("bisect", *words, "-k", "mapping")
    assert code == 2, line
    assert cause in line
