"""A property's verdict, from outcomes that are hard to get on demand."""

import dataclasses
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from packaging.version import Version

from lora_conformance.cases.observations import Locus
from lora_conformance.harness import known, targets
from lora_conformance.harness.failures import Failure, Outcome
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.search.budget import Allowance, Budget
from lora_conformance.harness.search.profiles import PROFILES
from lora_conformance.harness.search.property import Effort, Search
from lora_conformance.harness.search.results import PropertyResult
from lora_conformance.harness.search.verdicts import Verdicts

MISSING = Outcome("absent", reason="this release has no such thing")
OLD_TRITON = Outcome(
    "absent",
    reason="environment mismatch: a_kernel needs Triton 3.7.0, and this is 3.6.0",
    environment_mismatch=True,
)
EFFECTIVE, INEFFECTIVE = Outcome(effective=True), Outcome()
REFUSED = Outcome("refused", reason="ValueError: not supported")


@pytest.mark.parametrize(
    ("version", "outcomes", "verdict"),
    [
        (targets.PINNED, [MISSING], "error"),
        (targets.PINNED, [OLD_TRITON], "absent"),
        (targets.PINNED, [OLD_TRITON, MISSING], "error"),
        (targets.PINNED, [OLD_TRITON, REFUSED], "refused"),
        (targets.PINNED, [OLD_TRITON] * 40 + [REFUSED] * 8 + [MISSING], "refused"),
        (targets.PINNED, [OLD_TRITON] + [REFUSED] * 8, "error"),
        (targets.PINNED, [REFUSED] * 2, "refused"),
        (targets.PINNED, [REFUSED] * 8, "error"),
        (Version("0.5.17"), [MISSING], "absent"),
        (None, [MISSING], "error"),
        (Version("1.0.2"), [MISSING], "error"),
        (Version("0.5.17"), [INEFFECTIVE] + [MISSING] * 279, "error"),
        (Version("0.5.17"), [EFFECTIVE] + [MISSING] * 279, "pass"),
        (targets.PINNED, [EFFECTIVE] + [MISSING] * 279, "error"),
        (targets.PINNED, [EFFECTIVE] + [OLD_TRITON] * 279, "pass"),
        (targets.PINNED, [INEFFECTIVE] * 2, "error"),
        (targets.PINNED, [INEFFECTIVE] * 5 + [EFFECTIVE], "pass"),
    ],
)
def test_a_property_that_checked_little(pinned_case, version, outcomes, verdict):
    answers = iter(outcomes)
    judge = SimpleNamespace(
        target=SimpleNamespace(version=version), device="cpu", evaluate=lambda *_: next(answers)
    )
    search = Search(PropertyResult("a property"), Verdicts(KnownOnTarget(known.NONE, judge)), Effort())
    for seed in range(len(outcomes)):
        search.run(replace(pinned_case("rslora-ignored"), seed=seed))
    assert search.conclude().verdict == verdict


@pytest.mark.parametrize(("device", "verdict"), [("cuda", "known"), ("cpu", "error")])
def test_a_known_race_that_shows_only_once(pinned_case, device, verdict):
    """On a CPU nothing races, so the finding has to recur."""
    answers = iter([Outcome("finding", [Failure("wrong-value", Locus("absorbed_keys"), "", 1)])])
    judge = SimpleNamespace(
        target=SimpleNamespace(version=targets.PINNED),
        device=device,
        evaluate=lambda *_: next(answers, Outcome()),
    )
    search = Search(PropertyResult("a property"), Verdicts(KnownOnTarget(known.load(), judge)), Effort())
    search.run(replace(pinned_case("verify-graph-tail"), seed=99), pinned=True)
    assert search.conclude().verdict == verdict


@pytest.mark.parametrize(("on_record", "sped_up"), [(known.NONE, False), (known.load(), True)])
def test_only_an_excused_finding_is_confirmed_with_the_speed_up(pinned_case, on_record, sped_up):
    case, confirmations = replace(pinned_case("rslora-ignored"), seed=99), []

    def evaluate(tried, fresh, sped_up, _is_due_to_lora):
        confirmations.extend([sped_up] * fresh)
        failures = [Failure("wrong-value", Locus("qkv_proj"), "", 0)] * tried.adapters[0].rslora
        return Outcome("finding" if failures else "pass", failures)

    judge = SimpleNamespace(target=SimpleNamespace(version=targets.PINNED), device="cpu", evaluate=evaluate)
    Search(PropertyResult("a property"), Verdicts(KnownOnTarget(on_record, judge)), Effort()).run(case, True)
    assert confirmations == [sped_up]


def numbers(total, skipped):
    return iter(range(skipped, total))


def test_an_opening_and_the_rest_are_the_whole():
    budget = Budget(PROFILES["ci"], 1)
    opening, rest = (list(budget.allowance(90, part).take(numbers)) for part in ("opening", "rest"))
    assert opening == [0, 1, 2]
    assert opening + rest == list(range(90))


def test_a_property_that_is_running_can_be_given_more():
    allowance = Allowance("whole", limit=10)
    cases = allowance.take(numbers)
    first = next(cases)
    allowance.limit += 4
    assert [first, *cases] == list(range(14))


def test_a_new_field_of_a_result_adds_up_by_itself():
    @dataclasses.dataclass
    class WithLines(PropertyResult):
        lines: set[int] = dataclasses.field(default_factory=set)
        hits: dict[str, int] = dataclasses.field(default_factory=dict)
        probes: int = 0

    first = WithLines("a", "pass", lines={1}, hits={"f": 1}, probes=1)
    first.absorb(WithLines("a", "known", lines={2}, hits={"f": 2, "g": 1}, probes=2))
    assert first == WithLines("a", "known", lines={1, 2}, hits={"f": 3, "g": 1}, probes=3)
