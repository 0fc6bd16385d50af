"""A control is a case with only a fault's cause taken away. That it passes rules out our own code."""

import itertools
import runpy
from pathlib import Path

import ci_cases
import pytest
from msgspec.structs import replace

from lora_conformance.cases import launch_facts
from lora_conformance.cases.recipes import AdapterRecipe, Recipe
from lora_conformance.cases.types import AlignmentCase, Segment
from lora_conformance.cases.validity import problem
from lora_conformance.harness import known, targets
from lora_conformance.harness.known.on_target import KnownOnTarget, controlled
from lora_conformance.harness.search import architectures

KNOWN = known.load()
OPEN = [entry for entry in KNOWN.entries if entry.applies_to(targets.PINNED)]


def adapter(**changes):
    return lambda case: replace(case, adapters=(replace(case.adapters[0], **changes),))


def server(**changes):
    return lambda case: replace(case, server=replace(case.server, **changes))


@pytest.mark.parametrize("entry", OPEN, ids=lambda entry: entry.id)
def test_the_control_of_each_pinned_case_passes(judge, entry):
    for case in KNOWN.pinned[entry.id]:
        # A control may leave another fault's cause bare, as strict loading does that of a stray tensor.
        control = controlled(entry.without_its_cause(case), OPEN)
        outcome = judge.evaluate(control)
        # Some models can take no adapter at all. The control then shows that their base model is right.
        has_adapters = getattr(control, "adapters", True)
        assert (outcome.verdict, outcome.effective) == ("pass", bool(has_adapters)), outcome


def test_the_controls_suit_generated_cases():
    drawn = (itertools.islice(cases, 12) for _, cases in ci_cases.by_property(seed=0, scale=0.5))
    met = [(e, case) for case in itertools.chain(*drawn) for e in OPEN if e.has_its_cause(case)]
    assert len({entry for entry, _ in met}) > len([entry for entry in OPEN if not entry.modules]) / 2
    assert [(entry.id, case) for entry, case in met if entry.without_its_cause(case) is None] == []


def test_one_side_of_inklings_shared_experts_is_a_known_fault_and_no_error(judge, pinned_case):
    plain = adapter(
        targets=("shared.gate_proj", "shared.up_proj"), shared_outer=False, expert_format="numbered"
    )
    case = server(declare_shared_outer=False)(plain(pinned_case("one-sided-experts-inkling")))
    outcome = judge.evaluate(case)
    names = [KnownOnTarget(KNOWN, judge).ids(case, found) for found in outcome.failures]
    assert (problem(case), names) == (None, [["one-sided-experts"]])


def test_another_layers_renamed_keys_leave_the_embeddings_fault_known(pinned_case):
    renames = (("base_model.model.lm_head.lora_A.weight", "base_model.model.unembed_tokens.lora_A.weight"),)
    case = adapter(renames=renames)(pinned_case("nemotron-embeddings"))
    assert KNOWN.entry("nemotron-embeddings").has_its_cause(case)


@pytest.mark.parametrize("table", ["wte", "wpe"])
def test_the_control_of_the_embeddings_fault_leaves_out_any_table(table):
    case = architectures.case_of(
        "GPT2LMHeadModel", Recipe(adapters=(AdapterRecipe(names=(table, "c_attn")),))
    )
    assert launch_facts.named(KNOWN.entry("nemotron-embeddings").without_its_cause(case)) == {"c_attn"}


def test_stray_ids_do_not_overrun_what_the_suite_gives_the_naive_aligner(judge):
    case = AlignmentCase(
        "naive", slots=2, segments=(Segment(1, 5),), remote_routes=True, routes_past_end=True
    )
    assert {judge.evaluate(replace(case, seed=seed)).verdict for seed in range(8)} == {"pass"}


@pytest.mark.parametrize("name", ["peft-batched-experts", "first-part-missing", "unknown-modules"])
def test_strict_loading_is_no_workaround(judge, pinned_case, name):
    (found,) = judge.evaluate(server(strict_loading=True)(pinned_case(name))).failures
    assert found.kind == "crash"


def test_the_cuda_aligner_is_given_only_ids_that_sglang_would_give_it(judge):
    segments = (Segment(1, 7), Segment(0, 7))
    case = AlignmentCase("virtual", 2, 1, 64, 2, segments, remote_routes=True, routes_past_end=True, seed=92)
    assert judge.evaluate(case).verdict == "pass"


def test_the_page_of_findings_is_up_to_date():
    generator = runpy.run_path(str(Path(__file__).parents[1] / "docs/generate_findings.py"))
    assert generator["PAGE"].read_text() == generator["text"](), "run `make docs`"
