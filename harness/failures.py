"""What came of one case."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ..cases.observations import RANKS_DISAGREE, Locus, Wrapper
from ..cases.totals import Totals

Kind = Literal[
    "wrong-value",
    "wrong-shape",
    "wrong-state",
    "out-of-bounds",
    "crash",
    "hang",
    "does-not-compile",
    "dropped-weights",
    "race",
    "broken-import",
    # Only of a case that the base serves.
    "refusal",
]
# Of an adapter's tensors for modules that the reference has no site for.
OTHER_TENSORS = Locus(aspect="other tensors")
LOGPROBS = Locus(aspect="logprobs")
WRAPPERS = Locus(aspect="wrapped modules")


class Failure(Struct, frozen=True):
    kind: Kind
    locus: Locus
    message: str
    # The adapter that it is about: an index, -1 for the base model, or None if that is not known.
    adapter: int | None = None
    # Where it was first seen, as far as that is known.
    rank: int | None = None
    step: int | None = None
    # Which outputs differ, a text row for each token: "x" differs and "." agrees.
    picture: tuple[str, ...] = ()
    trace: str = ""
    # The parts of the site that differ, such as "v_proj".
    parts: tuple[str, ...] = ()
    # What SGLang logged while the case ran.
    warnings: tuple[str, ...] = ()

    @property
    def signature(self) -> str:
        """How the locus prints. Known-findings files match against it."""
        return str(self.locus)

    @property
    def key(self) -> tuple[Kind, str]:
        """Failures that print alike count as one."""
        return self.kind, self.signature

    @property
    def is_stop(self) -> bool:
        """Whether it cut the case short."""
        return self.kind in ("crash", "hang", "does-not-compile", "out-of-bounds")

    @property
    def depends_on_timing(self) -> bool:
        """A harmless change of a slot or of a schedule may then decide whether a case shows it."""
        return self.kind == "race" or self.locus == RANKS_DISAGREE


def not_recurring(found: Failure) -> str:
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


@dataclass(frozen=True)
class WrongValues:
    """One tensor that differs from the reference, kept for comparing it with the base's."""

    got: NDArray[Any]
    wrong: NDArray[np.bool_]
    # How far two runs that make the same mistake may lie apart.
    leeway: NDArray[Any]


@dataclass
class Outcome(Totals):
    verdict: Literal["pass", "finding", "refused", "absent", "error"] = "pass"
    failures: list[Failure] = field(default_factory=list)
    # Why the case was refused, absent or an error.
    reason: str = ""
    trace: str = ""
    # Whether the case could have failed: somewhere an adapter's effect is above the bound.
    effective: bool = False
    launches: int = 0
    specialisations: set[str] = field(default_factory=set)
    operands: dict[tuple[int, int], int] = field(default_factory=dict)
    drift: Drift | None = None
    # The case is absent for want of a newer Triton, not of something in SGLang.
    environment_mismatch: bool = False
    # For a case that is absent or an error: what the suite looked for in vain, and its file that did.
    symbol: str = ""
    bridge: str = ""
    # Of an architecture case: an adapter's modules whose loss would not have shown, and what SGLang has made of
    # the flags.
    unseen: set[tuple[int, str]] = field(default_factory=set)
    resolved: dict[str, Any] = field(default_factory=dict)
    # Of a start-up.
    wrappers: list[Wrapper] = field(default_factory=list)
    # Of an engine: how near to the bound it came.
    share_of_bound: float = 0.0
    # A refusal, as the failure that it is where the base serves the case.
    refusal: Failure | None = None
    # By a failure's locus and adapter, and then by where the tensor was seen.
    wrong_values: dict[tuple[Locus, int | None], dict[object, WrongValues]] = field(default_factory=dict)

    def fail(
        self,
        kind: Kind,
        locus: Locus,
        message: str,
        adapter: int | None = None,
        rank: int | None = None,
        step: int | None = None,
        trace: str = "",
    ) -> None:
        self.failures.append(Failure(kind, locus, message, adapter, rank, step, trace=trace))

    def add(self, found: Failure, where: object, values: WrongValues) -> None:
        self.failures.append(found)
        self.wrong_values.setdefault((found.locus, found.adapter), {})[where] = values

    @property
    def faults(self) -> list[Failure]:
        """The failures, and the refusal if there is one."""
        return [*self.failures, self.refusal] if self.refusal else self.failures
