"""`export` and `python`."""

import ast
import re
from pathlib import Path

import pytest

from lora_conformance.cases.types import Generate, Prompt
from lora_conformance.harness import known
from lora_conformance.harness.exports import exporting, scenario, source

KNOWN = known.load()


def export(judge, case, folder):
    return exporting.export(exporting.examine(case, KNOWN, judge), folder)


@pytest.fixture(scope="module")
def rslora(judge, pinned_case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert export(judge, pinned_case("rslora-ignored"), folder)[0]
    return folder


def test_a_script_is_short_and_needs_nothing_of_the_suite(rslora):
    script = (rslora / "repro.py").read_text()
    assert len(script.splitlines()) < 100
    assert "lora_conformance" not in script


def test_the_issue_has_every_section_and_the_controls_difference(rslora):
    text = (rslora / "issue.md").read_text()
    headings = [
        "Smallest input",
        "Expected and got",
        "Effect",
        "Cause",
        "Releases",
        "Workaround",
        "Environment",
    ]
    assert re.findall("^## (.*)", text, re.MULTILINE) == headings
    assert re.search(r"^-.*use_rslora", text, re.MULTILINE)


def test_pytest_fails_the_script_and_passes_its_control(rslora, command):
    done = command("python", "--sglang", "1.0.1", "-m", "pytest", rslora / "repro.py", rslora / "control.py")
    assert (done.returncode, "1 failed, 1 passed" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.parametrize("name", ["foreign-token-sentinel", "batch-races-unload", "other-files-loaded"])
def test_a_function_a_race_and_a_folder_reproduce(judge, pinned_case, tmp_path, name):
    assert export(judge, pinned_case(name), tmp_path)[0]


@pytest.mark.parametrize("name", ["stale-graph-tail", "aligner-past-end"])
def test_a_fixed_fault_is_not_said_to_reproduce(judge, pinned_case, tmp_path, name):
    reproduces, verdict = export(judge, pinned_case(name), tmp_path)
    assert (reproduces, "does not fail on sglang 1.0.1" in verdict) == (False, True), verdict
    assert "does not reproduce" in (tmp_path / "issue.md").read_text()


def test_a_control_without_lora_keeps_two_adapters_prefixes_apart():
    call = Generate((Prompt(0), Prompt(1), Prompt(0)))
    (plain,) = scenario.without_lora(scenario.Scenario({}, {}, (), (call,), {})).calls
    first, other, same = plain.prompts
    assert first == same != other


def test_earlier_files_are_not_replaced_unasked(one_line_error, rslora):
    case = Path(__file__).parents[1] / "fixtures/pinned/rslora-ignored.json"
    code, line = one_line_error("export", case, rslora)
    assert (code, "--force" in line) == (2, True)


@pytest.mark.parametrize("text", ['"; import os #', "'\"", "a\nb", "\\", "{x}", "\u2028é"])
def test_a_cases_text_stays_text(text):
    assert ast.literal_eval(source.literal({text: [text]})) == {text: [text]}
    assert ast.parse("\n".join(source.comment(text))).body == []
