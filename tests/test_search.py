"""A property's verdict, from outcomes that are hard to get on demand."""

from types import SimpleNamespace

import pytest
from packaging.version import Version

from lora_conformance.cases.observations import Locus
from lora_conformance.harness import known, targets
from lora_conformance.harness.failures import Failure, Outcome
from lora_conformance.harness.known.on_target import KnownOnTarget
from lora_conformance.harness.search.property import Effort, Search
from lora_conformance.harness.search.results import PropertyResult

MISSING = Outcome("absent", reason="this release has no such thing")
OLD_TRITON = Outcome(
    "absent",
    reason="environment mismatch: a_kernel needs Triton 3.7.0, and this is 3.6.0",
    environment_mismatch=True,
)
REFUSED = Outcome("refused", reason="ValueError: not supported")


@pytest.mark.parametrize(
    ("version", "outcomes", "verdict"),
    [
        (targets.PINNED, [MISSING], "error"),
        (targets.PINNED, [OLD_TRITON], "absent"),
        (targets.PINNED, [OLD_TRITON, MISSING], "error"),
        (targets.PINNED, [REFUSED] * 2, "refused"),
        (targets.PINNED, [REFUSED] * 8, "error"),
        (Version("0.5.17"), [MISSING], "absent"),
    ],
)
def test_a_property_that_ran_nothing(pinned_case, version, outcomes, verdict):
    answers = iter(outcomes)
    judge = SimpleNamespace(
        target=SimpleNamespace(version=version), device="cpu", evaluate=lambda *_: next(answers)
    )
    search = Search(PropertyResult("a property"), judge, KnownOnTarget(known.NONE, judge), Effort())
    for _ in outcomes:
        search.run(pinned_case("rslora-ignored"))
    assert search.conclude().verdict == verdict


@pytest.mark.parametrize(("device", "verdict"), [("cuda", "known"), ("cpu", "error")])
def test_a_known_race_that_shows_only_once(pinned_case, device, verdict):
    """On a CPU nothing races, so the entry counts as fixed and the finding has to recur."""
    answers = iter([Outcome("finding", [Failure("wrong-value", Locus("absorbed_keys"), "", 1)])])
    judge = SimpleNamespace(
        target=SimpleNamespace(version=targets.PINNED),
        device=device,
        evaluate=lambda *_: next(answers, Outcome()),
    )
    search = Search(PropertyResult("a property"), judge, KnownOnTarget(known.load(), judge), Effort())
    search.run(pinned_case("verify-graph-tail"), pinned=True)
    result = search.conclude()
    assert (result.verdict, result.fixed) == (verdict, ["verify-graph-tail"] * (device == "cpu"))
