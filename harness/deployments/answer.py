"""The answer for one launch: its verdict, and a command that passes if it does not."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .. import errors
from ..failures import Outcome
from ..search.verdicts import Verdicts
from . import command, coverage, substitutes, workarounds
from .command import Command
from .examination import Examination, OnTrial
from .given_files import GivenFiles
from .substitutes import Substitute
from .trials import Loading, Planner, Trial

# One refusal can stand before another.
_MOST_WORKAROUNDS = 4


def _refuses_the_command(trial: Trial, outcome: Outcome) -> bool:
    """If the launch has started and its twin does not, that is for the ways in which the twin differs."""
    is_of_a_call = outcome.refusal and outcome.refusal.adapter is not None
    return bool(outcome.refusal and (is_of_a_call or trial.is_start_up))


@dataclass(frozen=True)
class Answer:
    examination: Examination
    substitutes: list[Substitute]

    def _doubts(self) -> Iterator[str]:
        examination = self.examination
        yield from examination.doubts
        yield from coverage.doubts(examination)
        yield from (f"no case shows here what happens when {one.trait}" for one in self.substitutes)
        if left := examination.unchecked:
            yield f"{left:,} tensors are not checked; the others are served correctly"

    @property
    def verdict(self) -> tuple[str, int]:
        examination = self.examination
        failures = [fault for fault in examination.faults.values() if fault.finding.failure.kind != "refusal"]
        if failures or any(one.fails for one in self.substitutes):
            refusals = (
                outcome for trial, outcome in examination.setbacks if _refuses_the_command(trial, outcome)
            )
            also = "".join(
                {f"; it also declines this: {errors.one_line(one.reason)}": None for one in refusals}
            )
            return f"FAIL: SGLang will not serve this correctly{also}", errors.FINDING
        for trial, outcome in examination.setbacks:
            label = (
                "REFUSED: SGLang declines this" if _refuses_the_command(trial, outcome) else "COULD NOT TEST"
            )
            return f"{label}: {errors.one_line(outcome.reason or trial.name)}", errors.CANNOT_TEST
        if doubt := next(self._doubts(), None):
            return f"COULD NOT TEST: {errors.one_line(doubt)}", errors.CANNOT_TEST
        return "PASS: every check agrees with the reference", errors.CONFORMS


@dataclass(frozen=True)
class Examiner:
    files: GivenFiles
    verdicts: Verdicts
    gpu: str
    seed: int
    loading: Loading
    progress: OnTrial
    # Is told of each examination of the launch as it begins.
    on_begin: Callable[[Examination], None]

    def _examined(self, asked: Command, pins: bool, is_a_workaround: bool) -> Examination:
        planner = Planner(self.files, asked, self.gpu, self.seed, self.loading._replace(pins=pins))
        examination = Examination(planner, self.verdicts, self.progress)
        if not is_a_workaround:
            self.on_begin(examination)
        examination.examine()
        return examination

    def answer(self, asked: Command, is_a_workaround: bool = False) -> Answer:
        examination = self._examined(asked, self.loading.pins, is_a_workaround)
        # A user's adapter is loaded as a client would by default. How one of the suite's making is loaded is open.
        is_open = examination.planner.completes_the_command or not self.files.adapters[0].folder
        if (
            is_open
            and not (self.loading.way or self.loading.pins)
            and workarounds.needs_pinning(examination, self.verdicts.target)
        ):
            examination = self._examined(asked, True, is_a_workaround)
        return Answer(examination, list(substitutes.for_the_command(examination, self.verdicts.target)))

    def way_out(self, answer: Answer, announce: Callable[[str], None]) -> Command | None:
        """A launch with other flags that has passed. Each is read from its words, as the user's own was."""
        target = self.verdicts.target
        for _ in range(_MOST_WORKAROUNDS):
            asked = answer.examination.planner.command
            changes = workarounds.to_try(answer.examination, answer.substitutes, target)
            changes = {name: value for name, value in changes.items() if asked.values.get(name) != value}
            if not changes:
                return None
            pasted = asked.with_flags(**changes)
            flags = target.evaluator.parse_flags(pasted.local_flags)
            if flags.error:
                return None
            gone = [f"no {asked.typed[name]}" for name, value in changes.items() if value is None]
            announce(", ".join(filter(None, [shlex.join(asked.as_words(changes)), *gone])))
            other = command.read(pasted, flags, target.evaluator.target.name)
            answer = self.answer(other, is_a_workaround=True)
            if answer.verdict[1] == errors.CONFORMS:
                return other
        return None
