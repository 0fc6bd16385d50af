"""A property in a user's own file behaves as pytest and Hypothesis lead one to expect."""

import json
import subprocess
import sys

import pytest

OWN = """
from hypothesis import example, given, settings
from lora_conformance.cases.types import Adapter, Batch, Server, ServingCase
from lora_conformance.strategies.kernels import alignment_cases

RSLORA = ServingCase(
    "layers", server=Server(max_rank=4), adapters=(Adapter(4, targets=("o_proj",), rslora=True),), steps=(Batch(),)
)


@settings(max_examples=3)
@given(case=alignment_cases(cuda=False))
def test_three(conforms, case):
    conforms(case)


@settings(max_examples=3)
@example(case=RSLORA)
@given(case=alignment_cases(cuda=False))
def test_example(conforms, case):
    conforms(case)


@given(case=alignment_cases(cuda=False))
def test_assert(conforms, case):
    assert case.experts < 0, "my own claim"


@settings(deadline=50)
@given(case=alignment_cases(cuda=False))
def test_deadline(conforms, case):
    conforms(case)
"""
FLAGS = ("--sglang", "1.0.1", "--base", "none", "--no-known")


def properties(folder):
    report = json.loads((folder / "conformance-report/report.json").read_text())
    return {one["name"].partition("/")[2]: one for one in report["properties"]}, report


def test_examples_settings_and_asserts_count_and_the_last_failures_come_first(command, tmp_path):
    (tmp_path / "test_own.py").write_text(OWN)
    done = command("run", "test_own.py", "-n0", "--hypothesis-seed=5", *FLAGS)
    ran, report = properties(tmp_path)
    verdicts = {"three": "pass", "example": "finding", "assert": "finding", "deadline": "error"}
    assert {name: one["verdict"] for name, one in ran.items()} == verdicts, done.stdout
    assert (done.returncode, report["seed"], ran["three"]["cases"]) == (1, 5, 3)
    assert "my own claim" in ran["assert"]["assertion"]
    assert "--minutes" in ran["deadline"]["error"]

    # Without its example, only the last run's case can fail the property.
    (tmp_path / "test_own.py").write_text(OWN.replace("@example(case=RSLORA)\n", ""))
    plain = [sys.executable, "-m", "pytest", "-p", "lora_conformance.fixtures.plugin", "--lf", *FLAGS]
    done = subprocess.run(plain, cwd=tmp_path, capture_output=True, text=True)
    ran, report = properties(tmp_path)
    assert (done.returncode, ran["example"]["verdict"]) == (1, "finding"), done.stdout
    assert report["findings"][0]["after_cases"] == 1


@pytest.mark.parametrize("flag", ["--hypothesis-show-statistics", "--hypothesis-seed=x"])
def test_a_flag_of_hypothesis_that_cannot_apply_is_refused(command, flag):
    done = command("run", "--sglang", "1.0.1", flag)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert flag.partition("=")[0] in done.stderr


NO_ARCHITECTURE_SUITS = """
from hypothesis import given, strategies
from lora_conformance.cases.recipes import Recipe
from lora_conformance.cases.types import MappingCase

@given(recipe=strategies.just(Recipe("start-up", backend="no such backend")))
def test_unsuited(conforms, recipe):
    conforms.on_an_architecture(recipe)

@given(case=strategies.just(MappingCase()))
def test_without_a_token(conforms, case):
    conforms(case)
"""


def test_a_sample_of_architectures_that_cannot_run_gets_one_that_can(command, tmp_path):
    (tmp_path / "test_own.py").write_text(NO_ARCHITECTURE_SUITS)
    done = command("run", "test_own.py", "-n0", "--seed=0", *FLAGS)
    ran = properties(tmp_path)[0]
    assert ran["unsuited"]["verdict"] == "pass", done.stdout
    assert ran["unsuited"]["counts"] == {"refused": 1, "passed": 1}
    # The property after it gets no such case, which would hide that it has tested nothing.
    assert ran["without_a_token"]["error"].startswith("vacuous")


FEW_THAT_CANNOT_RUN = """
import itertools
from hypothesis import given, settings, strategies
from lora_conformance.cases.types import AlignmentCase

calls = itertools.count()

@settings(max_examples=2)
@given(seed=strategies.integers(0, 10**6))
def test_unlucky(conforms, seed):
    # The classic aligner is absent on a CPU. Drawing two cases takes fewer calls than this.
    conforms(AlignmentCase("classic" if next(calls) < 75 else "naive", seed=seed))

@settings(max_examples=2)
@given(seed=strategies.integers(0, 10**6))
def test_never(conforms, seed):
    conforms(AlignmentCase("classic", seed=seed))
"""


def test_a_few_cases_that_cannot_run_are_followed_by_more(command, tmp_path):
    (tmp_path / "test_own.py").write_text(FEW_THAT_CANNOT_RUN)
    done = command("run", "test_own.py", "-n0", "--seed=0", *FLAGS)
    ran = {name: (one["verdict"], one["cases"]) for name, one in properties(tmp_path)[0].items()}
    assert ran == {"unlucky": ("pass", 3), "never": ("error", 8)}, done.stdout
