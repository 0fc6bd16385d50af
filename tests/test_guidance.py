"""A timed run stays near the change, and a seed decides its cases."""

import contextlib
import functools
import pickle
import random
import string
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given

from lora_conformance.cases import variations
from lora_conformance.cases.observations import Locus
from lora_conformance.cases.types import Adapter, Batch, Layer, Layout, Model, Request, Server, ServingCase
from lora_conformance.fixtures.conforms import Conforms
from lora_conformance.harness import known
from lora_conformance.harness.change import Change
from lora_conformance.harness.change.statements import Statement
from lora_conformance.harness.failures import Failure, Outcome
from lora_conformance.harness.reports import changes
from lora_conformance.harness.search import turns
from lora_conformance.harness.search.budget import Allowance
from lora_conformance.harness.search.corpus import Corpus
from lora_conformance.harness.search.plans import Plan
from lora_conformance.harness.search.results import Finding, PropertyResult
from lora_conformance.strategies import layers, serving

PLAIN = ServingCase("layers", adapters=(Adapter(targets=("o_proj",)),), steps=(Batch(),))


def change_of(is_own=True):
    """A changed condition, its branch, and another function of that file."""
    head = Statement("a.py", 1, 0, "f", "if size > LIMIT:", is_changed=True, is_own=is_own)
    branch = Statement("a.py", 2, 4, "f", "return", after=0, is_changed=True, is_own=is_own)
    return Change(
        [head, branch, Statement("a.py", 9, 0, "g")],
        frozenset({"a.py"}),
        frozenset({0, 1}),
        frozenset({0, 1}),
    )


@given(case=layers.layer_cases(serving.dense))
def a_property(conforms, case):
    conforms(case)


def searched(size_of, limit, lengths):
    """The cases of turns of these lengths, where the code compares `size_of` a case with `limit`."""
    ran, conforms, corpus = [], Conforms(), Corpus(random.Random(0))

    def run(case, *_):
        ran.append(case)
        reached = {0, 1} if size_of(case) > limit else {0}
        return Outcome(effective=True, reached=reached, operands={(0, 0): size_of(case), (0, 1): limit})

    draw = functools.partial(conforms.drawn_by, functools.partial(a_property, conforms=conforms), "name", 0)
    for length in lengths:
        corpus, end = pickle.loads(pickle.dumps(corpus)), len(ran) + length
        given = (SimpleNamespace(device="cpu"), known.NONE, Path(), change_of(), corpus)
        plan = Plan(SimpleNamespace(run=run, finished=False), Allowance("opening", limit=2), draw, *given)
        plan.take_turn(corpus, lambda end=end: len(ran) < end)
    return ran


@pytest.mark.parametrize(
    ("size_of", "limit"),
    [
        (lambda case: max(batch.tokens for batch in case.batches), 3000),
        (lambda case: max(len(batch.requests) for batch in case.batches), 256),
        (lambda case: max(len({r.adapter for r in batch.requests}) for batch in case.batches), 12),
        (lambda case: max(adapter.rank for adapter in case.adapters), 256),
        (lambda case: case.model.hidden, 4096),
        (lambda case: case.model.hidden * max(batch.tokens for batch in case.batches), 1 << 17),
        (lambda case: case.server.slots, 40),
    ],
)
def test_variations_pass_a_limit_that_no_drawn_case_does(size_of, limit):
    assert max(map(size_of, searched(size_of, limit, [200]))) > limit


def test_where_the_turns_end_changes_no_case():
    search = functools.partial(searched, lambda case: case.model.hidden, 100)
    assert search([7, 1, 130, 12]) == search([150])


def test_a_larger_batch_stays_in_its_graph_and_a_larger_rank_in_its_pool():
    case = ServingCase(
        "layers", server=Server(graph_batch=1), adapters=PLAIN.adapters, steps=(Batch(mode="decode"),)
    )
    by_name = {axis.name: variations.resized(case, axis, 33, "cpu") for axis in variations.axes(case)}
    assert by_name["requests"].graph_size(Batch((Request(),) * 33, "decode")) == 33
    assert by_name["rank"].server.max_rank == 33
    assert by_name["hidden"].model.hidden == 40
    assert by_name["tokens"] is None


@pytest.mark.parametrize(("device", "width"), [("cpu", 18), ("cuda", 32)])
@pytest.mark.parametrize(("ffn", "name"), [("dense", "inner"), ("moe", "expert_inner")])
def test_on_a_gpu_each_ranks_share_of_an_mlp_stays_a_multiple_of_8(ffn, name, device, width):
    experts = 2 if ffn == "moe" else 0
    layers = (Layer("attention", ffn),)
    family = "qwen3_moe" if experts else Model().family
    model = Model(family, layers, heads=2, kv_heads=2, experts=experts, top_k=experts, **{name: 16})
    case = ServingCase("layers", model, Layout(tp=2), adapters=PLAIN.adapters, steps=(Batch(),))
    (axis,) = (axis for axis in variations.axes(case) if axis.name == name)
    assert getattr(variations.resized(case, axis, 18, device).model, name) == width


def test_time_goes_to_the_properties_that_come_nearest():
    claimed = turns.claims(change_of(), {"branch": {0, 1}, "head": {0}, "file": {2}, "far": set()})
    assert sorted(claimed, key=claimed.get) == ["far", "file", "head", "branch"]


def test_nothing_is_spent_on_other_code_that_no_case_enters():
    assert turns.claims(change_of(is_own=False), {"file": {2}}) == {}
    assert turns.claims(change_of(is_own=False), {"head": {0}})
    assert turns.claims(change_of(), {"far": set()})


def test_time_that_one_property_leaves_goes_to_the_later_ones(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    clock, queue = turns.Clock(615, 615, workers=2), [(name, 100) for name in "abcdef"]
    last = len(turns.ROUND_SHARES)
    shares = [clock.share(turns.Turn(last, queue[start:]), dict.fromkeys("abcde", 1)) for start in (0, 3, 5)]
    assert shares == [240, 600, 0]


@pytest.mark.parametrize(
    ("suspects", "faults"),
    [
        (["a", "a"], 1),
        (["a", "b"], 2),
        (["ab", "bc"], 1),
        (["a", "b", "ab"], 2),
        ([string.ascii_letters] * 2, 2),
    ],
)
def test_findings_with_a_suspect_in_common_are_one_fault(suspects, faults):
    findings = [
        Finding(
            PLAIN,
            Failure("wrong-value", Locus(f"site {site}"), ""),
            standing="regression",
            suspects=list(own),
        )
        for site, own in enumerate(suspects)
    ]
    assert len(changes.faults([PropertyResult("", findings=findings)])) == faults


def test_one_process_at_a_time_has_a_corpus(tmp_path):
    take = functools.partial(turns.corpus_of, tmp_path, "name", 0, waits=False)
    with contextlib.ExitStack() as stack:
        stack.enter_context(take()).drawn = 3
        assert stack.enter_context(take()) is None
    with take() as corpus:
        assert corpus.drawn == 3
