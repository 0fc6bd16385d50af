"""The answer for one launch: its verdict, its warnings, and a command that passes if it does not."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from .. import errors
from ..known import Entry
from ..search.verdicts import Verdicts
from . import coverage, launch, workarounds
from .deployment import Deployment
from .examination import Examination, Progress
from .launch import Launch
from .trials import Planner

# One refusal can stand before another.
_MOST_WORKAROUNDS = 3


@dataclass(frozen=True)
class Answer:
    examination: Examination
    # Known findings whose condition the launch meets where no twin can go, and whose pinned case fails.
    on_record: list[Entry]

    @property
    def verdict(self) -> tuple[str, int]:
        examination = self.examination
        if self.on_record or any(
            fault.finding.failure.kind != "refusal" for fault in examination.faults.values()
        ):
            return "FAIL: SGLang will not serve this correctly", errors.FINDING
        for result in examination.results:
            if result.verdict != "pass":
                label = "REFUSED: SGLang declines this" if result.verdict == "refused" else "COULD NOT TEST"
                reason = result.error or next(iter(result.reasons), result.name)
                return f"{label}: {errors.one_line(reason)}", errors.CANNOT_TEST
        if left := examination.unchecked:
            return (
                f"COULD NOT TEST: {left:,} tensors are not checked; the others are served correctly",
                errors.CANNOT_TEST,
            )
        return "PASS: every check agrees with the reference", errors.CONFORMS


@dataclass(frozen=True)
class Examiner:
    deployment: Deployment
    verdicts: Verdicts
    gpu: str
    seed: int
    progress: Progress

    def begin(self, asked: Launch) -> Examination:
        return Examination(Planner(self.deployment, asked, self.gpu, self.seed), self.verdicts, self.progress)

    def answer(self, examination: Examination) -> Answer:
        examination.examine()
        target = self.verdicts.target
        listed = coverage.on_record_for_the_launch(examination, target.entries)
        return Answer(examination, [entry for entry in listed if target.state(entry) == "present"])

    def way_out(self, answer: Answer, announce: Callable[[str], None]) -> Launch | None:
        """A launch with other flags that has passed. Each is read from its words, as the user's own was."""
        target = self.verdicts.target
        for _ in range(_MOST_WORKAROUNDS):
            asked = answer.examination.planner.launch
            changes = workarounds.to_try(answer.examination, answer.on_record, target)
            changes = {name: value for name, value in changes.items() if asked.values.get(name) != value}
            if not changes:
                return None
            words = asked.with_flags(**changes)
            flags = target.evaluator.parse_flags(launch.without_program(words))
            if flags.error:
                return None
            gone = [f"no {asked.typed[name]}" for name, value in changes.items() if value is None]
            announce(", ".join(filter(None, [shlex.join(launch.as_words(changes)), *gone])))
            other = launch.read(words, flags, target.evaluator.target.name)
            answer = self.answer(self.begin(other))
            if answer.verdict[1] == errors.CONFORMS:
                return other
        return None
