"""Where a search ended."""

from dataclasses import dataclass, field

from .tester import Revision


@dataclass(frozen=True)
class Conclusion:
    # Whether the change ends the fault, as opposed to starting it.
    is_fix: bool
    # Oldest first. More than one if skips hide which it is.
    candidates: list[Revision]
    files: list[str] = field(default_factory=list)
