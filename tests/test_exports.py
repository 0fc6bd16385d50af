"""`export` and `python`."""

import ast
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import ci_cases
import pytest
from msgspec.structs import fields, replace

from lora_conformance.cases import deployment, launches
from lora_conformance.cases.types import Aligner, AlignmentCase, Engine, EveryRoute, MappingCase
from lora_conformance.harness import known
from lora_conformance.harness.exports import exporting, source
from lora_conformance.harness.exports.subject import Subject
from lora_conformance.models.published import CannotBuild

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
    assert len(script.splitlines()) < 160
    assert "lora_conformance" not in script


def script_of(judge, case, is_control=False):
    subject = Subject(case, None, None, [], judge, frozenset(judge.parse_flags([]).values))
    return exporting.script(subject, exporting.Variant(case), is_control)


def constant(script, name):
    nodes = (node for node in ast.parse(script).body if isinstance(node, ast.Assign))
    return next(ast.literal_eval(node.value) for node in nodes if node.targets[0].id == name)


def test_every_kind_of_script_passes_ruff(judge, pinned_case, tmp_path):
    names = "batch-races-unload cache-key-collision update-skips-experts alora-ignored other-files-loaded"
    cases = [*map(pinned_case, names.split()), MappingCase(), *map(AlignmentCase, get_args(Aligner))]
    for number, case in enumerate(cases):
        (tmp_path / f"repro_{number}.py").write_text(script_of(judge, case))
    (tmp_path / "control.py").write_text(script_of(judge, cases[0], is_control=True))
    rules = ["--isolated", "--preview", "--select=E,F,W,B", "--ignore=E501"]
    done = subprocess.run(
        [sys.executable, "-m", "ruff", "check", *rules, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_a_script_has_the_flags_and_variables_that_its_case_runs_with(judge):
    drawn = (next(cases) for name, cases in ci_cases.by_property(seed=0) if name.startswith("engine/"))
    for case in drawn:
        if any(isinstance(step, EveryRoute) for step in case.steps):
            with pytest.raises(CannotBuild, match="HTTP server"):
                script_of(judge, case)
            continue
        script, deployed = script_of(judge, case), deployment.of(case)
        flags = constant(script, "FLAGS")
        assert flags["disable_overlap_schedule"] is not case.engine.overlap_scheduler
        left_out = {name for name, value in deployed.flags.items() if flags.get(name) != value}
        assert left_out <= {"tokenizer_worker_num", "quantization"}
        assert constant(script, "ENVIRONMENT") == {
            name: value for name, value in deployed.variables.items() if value
        }


# These say how a machine behaves, which is not up to a script.
TIMING = ("copy_takes", "copy_lag", "clock_gain")


@pytest.mark.parametrize("field", [field.name for field in fields(Engine) if field.name not in TIMING])
def test_every_setting_of_an_engine_changes_its_script(judge, pinned_case, field):
    case = replace(pinned_case("batch-races-unload"), engine=Engine(drainer=field == "drain_after"))
    usual = getattr(case.engine, field)
    words = {"prefix_cache": "host", "memory_saver": "discards", "role": "decodes"}
    other = words[field] if field in words else True if usual is False else usual + 2
    assert script_of(judge, replace(case, engine=replace(case.engine, **{field: other}))) != script_of(
        judge, case
    )


def test_a_script_has_its_cases_graphs(judge, pinned_case):
    case = pinned_case("batch-races-unload")
    flags = constant(script_of(judge, replace(case, server=replace(case.server, graph_tokens=32))), "FLAGS")
    graphs = {name: value for name, value in flags.items() if "graph" in name}
    assert graphs == {"disable_decode_cuda_graph": True, "cuda_graph_max_bs_prefill": 32}


def test_a_flag_that_a_script_does_without_is_named(judge, pinned_case):
    case = launches.with_flags(pinned_case("auto-runner"), speculative_algorithm="EAGLE\nimport os")
    script = script_of(judge, case)
    assert "speculative_algorithm" not in constant(script, "FLAGS")
    assert re.search(r"^# .*speculative_algorithm", script, re.MULTILINE)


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
    assert done.returncode == 1, done.stdout + done.stderr
    assert "1 failed, 1 passed" in done.stdout


@pytest.mark.parametrize(
    "name",
    ["foreign-token-sentinel", "batch-races-unload", "other-files-loaded", "overlap-load-splits-ranks"],
)
def test_a_function_a_race_a_folder_and_a_hang_reproduce(judge, pinned_case, tmp_path, name):
    assert export(judge, pinned_case(name), tmp_path)[0]


@pytest.mark.parametrize("name", ["stale-graph-tail", "aligner-past-end"])
def test_a_fixed_fault_is_not_said_to_reproduce(judge, pinned_case, tmp_path, name):
    reproduces, verdict = export(judge, pinned_case(name), tmp_path)
    assert reproduces is False, verdict
    assert "does not fail on sglang 1.0.1" in verdict
    assert "does not reproduce" in (tmp_path / "issue.md").read_text()


def test_a_control_without_lora_has_no_adapter_and_no_flag_for_one(judge, pinned_case):
    script = script_of(judge, pinned_case("batch-races-unload"), is_control=True)
    assert constant(script, "ADAPTERS") == {}
    assert [name for name in constant(script, "FLAGS") if "lora" in name] == []


def test_earlier_files_are_not_replaced_unasked(one_line_error, rslora):
    case = Path(__file__).parents[1] / "fixtures/pinned/rslora-ignored.json"
    code, line = one_line_error("export", case, rslora)
    assert code == 2
    assert "--force" in line


@pytest.mark.parametrize("text", ['"; import os #', "'\"", "a\nb", "\\", "{x}", "\u2028é"])
def test_a_cases_text_stays_text(text):
    assert ast.literal_eval(source.literal({text: [text]})) == {text: [text]}
    assert ast.parse("\n".join(source.comment(text))).body == []
