"""In a report folder, the suite touches only what it wrote."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lora_conformance.cases import files
from lora_conformance.cases.inputs import BadInput
from lora_conformance.harness.reports import ownership
from lora_conformance.harness.reports.folder import ReportFolder, Run
from lora_conformance.harness.reports.journal import Journal


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def report_into(folder):
    run = Run(None, "cpu", 0, "ci")
    with ReportFolder(folder).reporting(run):
        run.exit_code = 0


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *((("run", "--profil", "smok"), name) for name in ownership.OF_A_RUN),
        *((("matrix",), name) for name in ownership.OF_A_MATRIX),
        (("check", "--model", "."), "summary.md"),
        (("replay", "case.json"), "report.json"),
    ],
)
@pytest.mark.parametrize("text", ["**Passed.** my exam", '{"format": 1, "properties": [1]}', "[]", ""])
def test_a_users_file_of_the_same_name_stays(one_line_error, tmp_path, words, name, text):
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    code, line = one_line_error(*words, "--report-dir", ".")
    assert code == 2
    assert name in line
    assert contents(tmp_path) == before


def test_plain_pytest_leaves_it_too(tmp_path):
    (tmp_path / "summary.md").write_text("mine")
    properties = Path(__file__).parents[1] / "conformance"
    words = [sys.executable, "-m", "pytest", properties, f"--report-dir={tmp_path}"]
    assert subprocess.run(words, capture_output=True).returncode == 2
    assert contents(tmp_path) == {tmp_path / "summary.md": b"mine"}


def test_a_page_is_replaced_until_someone_edits_it(tmp_path):
    report_into(tmp_path)
    report_into(tmp_path)
    with (tmp_path / "summary.md").open("a") as page:
        page.write("Ask about this one.\n")
    before = contents(tmp_path)
    with pytest.raises(BadInput, match="edited"):
        report_into(tmp_path)
    assert contents(tmp_path) == before


def test_a_folder_of_format_1_is_the_suites_own(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format1") / "report", tmp_path / "report")
    results = (folder / "report.json").read_bytes()
    report_into(folder)
    ownership.require_ours(folder, ownership.OF_A_MATRIX)
    assert (folder / "earlier-report.json").read_bytes() == results


def test_only_a_killed_runs_journal_is_removed(tmp_path):
    for name in ("running-2024/notes.txt", "running-2025/case-of-worker-0.json", "running-2025/mine.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "running-2026").mkdir()
    before = contents(tmp_path)
    Journal.started_in(tmp_path)
    Journal.started_in(tmp_path).remove()
    assert contents(tmp_path) == before


def test_an_edited_case_is_not_overwritten(tmp_path, pinned_case):
    folder, case = ReportFolder(tmp_path), pinned_case("rslora-ignored")
    folder.create()
    edited = tmp_path / folder.save(case)
    edited.write_text("edited")
    assert files.load(tmp_path / folder.save(case)) == case
    assert edited.read_text() == "edited"
