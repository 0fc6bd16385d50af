"""Every property's first cases run before the rest of any."""

import functools
import json
import xml.etree.ElementTree as ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from lora_conformance.cases.inputs import BadInput
from lora_conformance.cases.types import MappingCase
from lora_conformance.fixtures import parts
from lora_conformance.fixtures.conforms import Conforms
from lora_conformance.harness.search.results import PropertyResult
from lora_conformance.strategies.kernels import mapping_cases

EIGHT_PROPERTIES = """
from hypothesis import given, settings
from lora_conformance.strategies.kernels import alignment_cases
""" + "".join(
    f"""
@settings(max_examples=7)
@given(case=alignment_cases(cuda=False))
def test_{number}(conforms, case):
    conforms(case)
"""
    for number in range(8)
)


@given(case=mapping_cases(on_kernel=False))
def a_property(conforms, case):
    conforms(case)


def drawn(total, skipped=0, test=a_property):
    conforms = Conforms()
    return list(conforms.drawn_by(functools.partial(test, conforms=conforms), "name", 0, total, skipped))


def test_the_first_cases_and_the_rest_are_the_whole():
    assert drawn(3) + drawn(20, skipped=3) == drawn(20)


@pytest.mark.parametrize(
    "path",
    [
        "hypothesis.internal.conjecture.engine.ConjectureRunner.generate_mutations_from",
        "hypothesis.internal.conjecture.providers._get_local_constants",
    ],
)
def test_a_private_name_of_hypothesis_that_has_gone_is_named(monkeypatch, path):
    monkeypatch.delattr(path)
    with pytest.raises(BadInput, match=path.rpartition(".")[2]):
        drawn(3)


def test_numbers_in_loaded_source_files_change_no_case(monkeypatch):
    @given(slots=st.integers(1, 1000))
    def with_any_number(conforms, slots):
        conforms(MappingCase(slot_ranks=(slots,)))

    before = drawn(200, test=with_any_number)
    local = Constants()
    for number in range(100, 200):
        local.add(number)
    monkeypatch.setattr(providers, "_local_constants", local)
    providers.CONSTANTS_CACHE.cache.clear()
    assert drawn(200, test=with_any_number) == before


def test_a_finding_among_the_first_cases_stands():
    first = PropertyResult("a-first-cases", "finding", cases=2, counts={"failed": 1, "passed": 1})
    rest = PropertyResult("a", "pass", cases=5, counts={"passed": 5})
    (whole,) = parts.by_property({first.name: first, "a": rest}).values()
    assert (whole.name, whole.verdict, whole.counts) == ("a", "finding", {"failed": 1, "passed": 6})


def test_a_property_whose_rest_has_not_run_has_not_passed():
    first = PropertyResult("a-first-cases", "pass", cases=2)
    assert parts.by_property({first.name: first})["a"].verdict == "interrupted"


def test_a_run_takes_all_first_cases_first_and_reports_each_property_once(command, tmp_path):
    (tmp_path / "test_own.py").write_text(EIGHT_PROPERTIES)
    done = command("run", "test_own.py", "-n0", "--sglang", "1.0.1", "--junitxml=junit.xml")
    names = [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")]
    assert [name.endswith("-first-cases") for name in names] == [True] * 8 + [False] * 8
    report = json.loads((tmp_path / "conformance-report/report.json").read_text())
    assert (done.returncode, [one["cases"] for one in report["properties"]]) == (0, [7] * 8)
