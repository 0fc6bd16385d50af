"""A known finding excuses its own fault, on the releases that have it, and nothing else."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from packaging.version import Version

from lora_conformance.cases.facts import facts
from lora_conformance.cases.inputs import BadInput
from lora_conformance.cases.observations import Locus
from lora_conformance.cases.types import Adapter, Batch, Request
from lora_conformance.harness import known, targets
from lora_conformance.harness.failures import Failure, Outcome
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.search.property import Effort, Search
from lora_conformance.harness.search.results import Fix, PropertyResult
from lora_conformance.harness.search.verdicts import Verdicts

BUILT_IN = known.load()
OPEN = [entry for entry in BUILT_IN.entries if entry.applies_to(targets.PINNED)]
FIXED = [entry for entry in BUILT_IN.entries if entry not in OPEN]


def searching(judge, entries=BUILT_IN):
    return Search(PropertyResult(""), Verdicts(KnownOnTarget(entries, judge)), Effort())


@pytest.fixture(scope="module")
def on_target(judge):
    return KnownOnTarget(BUILT_IN, judge)


@pytest.mark.parametrize("entry", OPEN, ids=lambda entry: entry.id)
def test_each_pinned_case_of_an_open_finding_shows_it_and_no_other(on_target, entry):
    for case in BUILT_IN.pinned[entry.id]:
        outcome = on_target.outcome(case)
        if {"far-expert", "far-token"} & set(entry.when):
            assert outcome.verdict == "absent"
            assert "--device cuda" in outcome.reason
        else:
            assert {name for one in outcome.faults for name in on_target.ids(case, one)} == {entry.id}


@pytest.mark.parametrize("entry", FIXED, ids=lambda entry: entry.id)
def test_a_fixed_finding_is_gone_from_the_pinned_release(judge, entry):
    on_target = KnownOnTarget(BUILT_IN, judge)
    statuses = {on_target.status_of(entry, case) for case in BUILT_IN.pinned[entry.id]}
    # The first needs real graphs. The others show other faults on record.
    expected = {"piecewise-capture": {"untested"}}
    others = (
        "unplaced-tensors-kill",
        "wrapper-postprocess",
        "abort-strands-copy",
        "score-route-drops-adapter",
    )
    expected |= {name: {"fails-otherwise"} for name in others}
    assert statuses <= expected.get(entry.id, {"passes", "refused"})


def test_a_fixed_fault_that_comes_back_is_new(pinned_case):
    case, found = pinned_case("gated-virtual"), Failure("wrong-value", Locus("experts.gate_up_proj"), "", 0)
    ids = [
        BUILT_IN.first_id(case, found, version) for version in (Version("0.5.22"), Version("0.5.23"), None)
    ]
    assert ids == ["gated-virtual", None, None]


def test_an_odd_adapter_does_not_excuse_its_plain_neighbour(pinned_case):
    case = pinned_case("rslora-ignored")
    case = replace(case, adapters=(*case.adapters, Adapter(targets=("o_proj",))))
    ids = [
        BUILT_IN.first_id(case, Failure("wrong-value", Locus("o_proj"), "", adapter), None)
        for adapter in (0, 1, -1)
    ]
    assert ids == ["rslora-ignored", None, None]


def test_an_entry_whose_pinned_case_passes_is_reported_as_fixed_and_excuses_nothing(judge, pinned_case):
    failing = pinned_case("rslora-ignored")
    passing = replace(failing, adapters=(replace(failing.adapters[0], rslora=False),))
    entries = tuple(entry for entry in OPEN if entry.id == "rslora-ignored")
    search = searching(judge, known.KnownFindings(entries, {"rslora-ignored": [passing]}))
    search.run(failing)
    result = search.conclude()
    assert (result.verdict, result.fixes) == ("finding", [Fix("rslora-ignored")])


def test_a_release_from_before_a_fault_has_not_fixed_it():
    entry = BUILT_IN.entry("update-wrapped-kv-b")

    def fix_on(release):
        target = SimpleNamespace(version=Version(release))
        passing = SimpleNamespace(target=target, device="cpu", evaluate=lambda *_: Outcome())
        return Verdicts(KnownOnTarget(BUILT_IN, passing)).fix_of(entry)

    assert (fix_on("0.5.23"), fix_on("1.0.2")) == (None, Fix(entry.id))


def test_a_pinned_case_that_fails_in_another_way_is_no_fix():
    dropped = Outcome("finding", [Failure("dropped-weights", Locus("down_proj"), "", 0)])
    judge = SimpleNamespace(target=SimpleNamespace(version=None), device="cpu", evaluate=lambda *_: dropped)
    assert Verdicts(KnownOnTarget(BUILT_IN, judge)).fix_of(BUILT_IN.entry("int32-slot-offset")) is None


def test_a_hang_of_overlap_loading_is_not_the_leaked_reference(pinned_case):
    case, hang = (
        pinned_case("abort-strands-copy"),
        Failure("hang", Locus(aspect="generate never returns"), ""),
    )
    assert [entry.id for entry in BUILT_IN.explaining(case, hang, Version("0.5.12"))] == [
        "abort-strands-copy"
    ]


@pytest.mark.parametrize("name", ["hang-up-in-acquire", "hang-up-orphans-adapter"])
def test_a_hang_up_that_takes_a_stream_over_http_is_pinned_so(pinned_case, name):
    assert "streamed" in facts(pinned_case(name))
    assert "streamed /generate" in BUILT_IN.entry(name).summary


def test_a_bias_that_no_checkpoint_fills_accuses_nothing(judge, pinned_case):
    assert judge.evaluate(pinned_case("head-bias-under-lora")).verdict == "pass"


def test_an_entry_with_no_control_excuses_by_its_symptoms(judge, pinned_case):
    entry = replace(BUILT_IN.entry("q-without-v"), control=None, cause=None, effect=None)
    search = searching(judge, known.KnownFindings((entry,), BUILT_IN.pinned))
    search.run(pinned_case("q-without-v"), pinned=True)
    assert search.conclude().verdict == "known"


@pytest.mark.parametrize("entry", OPEN, ids=lambda entry: entry.id)
def test_the_cause_of_an_open_finding_is_in_the_pinned_release(pinned_release, entry):
    source = (pinned_release.root / "sglang" / entry.cause.file).read_text()
    assert any(f"{kind} {entry.cause.function}(" in source for kind in ("def", "class"))


def test_a_known_finding_is_listed_with_a_case_that_shows_it_alone(judge, pinned_case):
    case = pinned_case("rslora-ignored")
    busy = replace(
        case,
        adapters=(Adapter(targets=("o_proj",)), *case.adapters),
        steps=(Batch((Request(0, 3), Request(1, 5))),),
    )
    search = searching(judge)
    search.run(busy)
    (finding,) = search.conclude().findings
    assert finding.known == "rslora-ignored"
    assert finding.confirmed is True
    assert len(finding.case.adapters) == 1
    assert finding.case.steps == (Batch(),)


def test_a_property_whose_adapters_do_nothing_is_vacuous(judge, pinned_case):
    search = searching(judge)
    for seed in range(8):
        search.run(replace(pinned_case("rslora-ignored"), steps=(Batch((Request(None),)),), seed=seed))
    result = search.conclude()
    assert (result.verdict, result.error.partition(":")[0]) == ("error", "vacuous")


def test_a_file_of_format_1_opens_whole():
    (entry,) = known.load(Path(__file__).with_name("format1") / "known-findings.toml").entries
    assert (entry.id, entry.when, entry.fixed_in, entry.symptoms[0].when) == (
        "mine",
        ("tp", "!dp"),
        "1.2.0",
        ("backend=csgmv",),
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format = 1", "format = 2", "format = 1"),
        ('"!dp"', '"!dq"', "not a fact"),
        ("qkv_proj", "qkv_proj(", "not a regular expression"),
        ('"1.2.0"', '"soon"', "not a release"),
        ('"1.2.0"', '""', "fixed_in = '' is not a release"),
        ("backend=csgmv", "backend=tritn", "'backend=triton' is"),
        ("backend=csgmv", "target=qproj", "'target=q_proj' is"),
        ("backend=csgmv", "family=lama", "'family=llama' is"),
        ("summary", "summery", "summery"),
        ('when = ["tp"', 'control = "ep"\nwhen = ["tp"', "must be one of the facts in its `when`"),
        ('when = ["tp"', 'control = "tp"\nwhen = ["tp"', "cannot take 'tp' out of a case"),
        ("", "", "cannot read the case file"),
    ],
)
def test_a_damaged_file_names_the_cause(tmp_path, old, new, cause):
    text = (Path(__file__).with_name("format1") / "known-findings.toml").read_text()
    (tmp_path / "known.toml").write_text(text.replace(old, new))
    with pytest.raises(BadInput, match=cause):
        known.load(tmp_path / "known.toml")
