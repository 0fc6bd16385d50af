"""What a release offered can still be imported from where it was, and still works."""

import importlib
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from lora_conformance import moved
from lora_conformance.cases import types
from lora_conformance.harness.workers import pool

LINES = Path(__file__).with_name("released-names.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in (line.split() for line in LINES if not line.startswith("#"))}


def released(module):
    return importlib.import_module(f"lora_conformance.{module}")


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_is_there(module):
    assert [name for name in RELEASED[module] if not hasattr(released(module), name)] == []


def test_the_table_forwards_only_what_was_released():
    assert moved.TABLE.keys() <= RELEASED.keys()


@pytest.mark.parametrize(
    "statement",
    [
        "from lora_conformance.strategies.cases.types import *; ServingCase('layers').live or exit(1)",
        "from lora_conformance.harness import crew; crew.Crew",
        "import lora_conformance.strategies.cases.files as files; files.case_id",
    ],
)
def test_an_old_import_works_as_a_programs_first(statement, tmp_path):
    done = subprocess.run([sys.executable, "-c", statement], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_old_name_is_the_same_object():
    assert released("strategies.cases.types").ServingCase is types.ServingCase


def test_a_constant_that_is_set_through_its_old_module_takes_effect(monkeypatch):
    monkeypatch.setattr(released("harness.crew"), "MOST_CPU_SECONDS", 1.5)
    assert pool.MOST_CPU_SECONDS == 1.5


def test_lists_that_became_registries_keep_their_entries():
    checks = {"sizing", "slicing", "moe-kernels", "layers", "logprobs", "packing"}
    validity = released("strategies.cases.validity")
    assert checks <= set(get_args(released("strategies.cases.types").Check))
    assert {"llama", "qwen3_moe", "deepseek_v3"} <= set(validity.WHOLE_FORWARD)
    assert {"qwen3_moe", "deepseek_v3", "qwen3_5", "gpt_oss", "nemotron_h"} <= set(validity.DP_ATTENTION)


def test_a_stop_takes_its_signature_as_text():
    stop = released("strategies.cases.observations").Stop("crash", "why", "KeyError in load", 3)
    assert (stop.signature, str(stop.locus), stop.rank) == ("KeyError in load", "KeyError in load", 3)
