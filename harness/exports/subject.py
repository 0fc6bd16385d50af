"""What an export is about, and what came of running its scripts."""

from dataclasses import dataclass

from ...cases.types import Case
from ..evaluate import Evaluator
from ..failures import Failure
from ..known import Entry
from ..targets import Target


@dataclass(frozen=True)
class Subject:
    case: Case
    # None if the case does not fail on the target.
    failure: Failure | None
    entry: Entry | None
    # The entry's other cases. One of them may reach its fault through the engine where this case does not.
    relatives: list[Case]
    judge: Evaluator
    # The fields of the target's ServerArgs.
    flag_names: frozenset[str]

    @property
    def target(self) -> Target:
        return self.judge.target

    @property
    def title(self) -> str:
        if self.entry:
            return self.entry.summary.partition(". ")[0]
        found = self.failure
        return f"{found.kind.replace('-', ' ').capitalize()} at {found.signature}" if found else "A LoRA case"


@dataclass(frozen=True)
class ScriptRun:
    script: str
    # None if it was stopped for taking too long.
    exit_code: int | None
    output: str


@dataclass(frozen=True)
class Attempt:
    case: Case
    repro: ScriptRun
    control: ScriptRun | None
    # Why this is no reproduction.
    doubt: str | None
