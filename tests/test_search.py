"""When a property in which no case could run fails the run."""

from types import SimpleNamespace

import pytest
from packaging.version import Version

from lora_conformance.harness import known, targets
from lora_conformance.harness.excuses import Excuses
from lora_conformance.harness.search import Effort, Search
from lora_conformance.harness.verdicts import Outcome

MISSING = Outcome("absent", reason="this release has no such thing")
OLD_TRITON = Outcome("absent", reason="environment mismatch: a_kernel needs Triton 3.7.0, and this is 3.6.0")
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
    search = Search("a property", judge, Excuses(known.NONE, judge), Effort())
    for _ in outcomes:
        search.run(pinned_case("rslora-ignored"))
    assert search.conclude().verdict == verdict
