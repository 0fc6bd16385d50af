"""Records that add up by themselves, so that a new field needs no code to join it."""

import dataclasses
from collections import Counter
from typing import Any


def _sum(declared: object, first: Any, second: Any) -> Any:
    if not first or not second:
        return first or second or first
    if declared == dict[str, int]:
        return dict(Counter(first) + Counter(second))
    if isinstance(first, bool | set | dict):
        return first | second
    # Of two reasons, cases or stops, the first stands.
    return first if isinstance(first, str) or not hasattr(first, "__add__") else first + second


@dataclasses.dataclass(kw_only=True)
class Totals:
    """A field here goes from a rank's observation to its case's outcome, its property's result and the report."""

    stand_ins: set[str] = dataclasses.field(default_factory=set)
    # How often SGLang's own graph runners replayed a CUDA graph.
    graph_replays: int = 0
    # The watched statements that ran, by their numbers.
    reached: set[int] = dataclasses.field(default_factory=set)
    # The HTTP server's routes that take a model or an adapter, and those of them that a case could test.
    routes: set[str] = dataclasses.field(default_factory=set)
    tested_routes: set[str] = dataclasses.field(default_factory=set)

    def totals(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Totals)}

    def absorb(self, other: "Totals") -> None:
        """Adds every field of a record of the same class. No value is changed in place, so they may be shared."""
        for field in dataclasses.fields(other):
            setattr(self, field.name, _sum(field.type, getattr(self, field.name), getattr(other, field.name)))
