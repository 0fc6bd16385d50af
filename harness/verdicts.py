"""What came of one case."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

Kind = Literal[
    "wrong-value",
    "wrong-shape",
    "wrong-state",
    "out-of-bounds",
    "crash",
    "hang",
    "does-not-compile",
    "dropped-weights",
]


class Discrepancy(Struct, frozen=True):
    kind: Kind
    # Says where, and stays the same while a case shrinks: a site, a buffer, or an exception and its function.
    signature: str
    message: str
    # The adapter that it is about: an index, -1 for the base model, or None if that is not known.
    adapter: int | None = None
    # Which outputs differ, a text row for each token: "x" differs and "." agrees.
    picture: tuple[str, ...] = ()
    trace: str = ""
    # The parts of the site that differ, such as "v_proj".
    parts: tuple[str, ...] = ()

    @property
    def key(self) -> tuple[Kind, str]:
        return self.kind, self.signature


def not_recurring(found: Discrepancy) -> str:
    return f"a {found.kind} at {found.signature} did not recur in a fresh worker"


class Drift(Struct, frozen=True):
    """Absolute differences in logprobs."""

    largest: float = 0.0
    mean: float = 0.0
    tokens: int = 0

    def __add__(self, other: "Drift") -> "Drift":
        tokens = self.tokens + other.tokens
        mean = (self.mean * self.tokens + other.mean * other.tokens) / max(tokens, 1)
        return Drift(max(self.largest, other.largest), mean, tokens)


@dataclass
class Outcome:
    verdict: Literal["pass", "finding", "refused", "absent", "error"] = "pass"
    discrepancies: list[Discrepancy] = field(default_factory=list)
    # Why the case was refused, absent or an error.
    reason: str = ""
    trace: str = ""
    # Whether the case could have failed: somewhere an adapter's effect is above the bound.
    effective: bool = False
    stand_ins: set[str] = field(default_factory=set)
    launches: int = 0
    specialisations: set[str] = field(default_factory=set)
    drift: Drift | None = None
