"""The one way from a case to its verdict."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..reference import expected
from ..strategies.cases import limits
from ..strategies.cases.observations import Observation, ParsedFlags, Stop
from ..strategies.cases.types import AlignmentCase, Case, Compilation, MappingCase, ServingCase
from . import compilation
from .compare import routing, states, values
from .crew import Crew
from .errors import CannotTest, one_line
from .gpus import GpuPool, visible_count
from .messages import Hello, ParseFlags
from .nursery import nursery
from .targets import Target
from .verdicts import Discrepancy, Outcome, not_recurring


def _judge_serving(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    found = outcome.discrepancies
    found += [*states.compare(case, seen), *states.compare_strays(case, seen)]
    outcome.effective = any(state.refusal for state in seen.states.values())
    for spot in seen.overwritten:
        found.append(
            Discrepancy(
                "wrong-state", f"{spot.site} input", f"{values.place(spot)}: {spot.site} wrote to its input"
            )
        )
    if case.check in ("sizing", "packing"):
        if not seen.stop:
            found += (
                values.compare_shapes(case, seen) if case.check == "sizing" else states.compare_buffers(seen)
            )
            outcome.effective = True
    elif case.check == "logprobs":
        if seen.tensors:
            # Imported here because it brings in torch and transformers.
            from .compare import logprobs

            logprobs.compare(case, seen, outcome)
    elif seen.tensors or not seen.stop:
        slicing = case.check == "slicing"
        for spot, wanted in expected.slot_contents(case) if slicing else expected.outputs(case):
            if spot in seen.tensors or not seen.stop:
                found += values.compare(case, spot, wanted, seen)
                outcome.effective = outcome.effective or values.shows_an_effect(wanted)


def _stop_discrepancy(stop: Stop) -> Discrepancy:
    when = "" if stop.step is None else f", step {stop.step}"
    message = f"rank {stop.rank}{when}: {one_line(stop.message)}"
    return Discrepancy(stop.kind, stop.signature, message, stop.adapter, trace=stop.trace)  # type: ignore[arg-type]


def judge(case: Case, seen: Observation) -> Outcome:
    """Whatever was seen before a stop still counts."""
    outcome = Outcome(stand_ins=seen.stand_ins, launches=seen.launches, specialisations=seen.specialisations)
    if isinstance(case, MappingCase):
        outcome.discrepancies += routing.compare_mapping(case, seen)
        outcome.effective = any(step.tokens for step in case.steps) and not seen.stop
    elif isinstance(case, AlignmentCase):
        outcome.discrepancies += () if seen.stop else routing.compare_alignment(case, seen)
        outcome.effective = not seen.stop
    else:
        _judge_serving(case, seen, outcome)
    if stop := seen.stop:
        if stop.kind in ("refused", "absent", "error"):
            outcome.verdict, outcome.reason, outcome.trace = stop.kind, stop.message, stop.trace
        else:
            outcome.discrepancies.append(_stop_discrepancy(stop))
    # The same fault shows on every rank and in every layer. Its first sighting says it all.
    distinct = {(found.key, found.adapter): found for found in reversed(outcome.discrepancies)}
    outcome.discrepancies = [
        found for found in outcome.discrepancies if distinct[found.key, found.adapter] is found
    ]
    if outcome.discrepancies:
        outcome.verdict = "finding"
    return outcome


class Evaluator:
    def __init__(
        self, target: Target, device: str, home: Path, index: int = 0, hello: Hello | None = None
    ) -> None:
        """`home` is a nursery's folder, and `index` tells apart the evaluators that share it."""
        self.target, self.device = target, device
        self._home, self._hello = home, hello or Hello()
        self._gpus = GpuPool(home, index, visible_count()) if device == "cuda" else None
        self._crew = Crew(home, self._hello, self._gpus)
        self._compiler = compilation.Compiler(target.root)

    def environment(self) -> dict[str, str]:
        return self._crew.hire(1)[0].environment

    def parse_flags(self, words: Sequence[str]) -> ParsedFlags:
        (worker,) = self._crew.hire(1)
        worker.connection.send(ParseFlags(tuple(words)))
        try:
            parsed: ParsedFlags = worker.connection.recv()
        except (EOFError, OSError):
            raise CannotTest(f"cannot ask SGLang to parse the flags: {worker.death(0).message}") from None
        return parsed

    def observe(self, case: Case, fresh: bool = False) -> Observation:
        """`fresh` runs the case in new workers, on Triton's interpreter as it ships."""
        if reason := limits.excess(case, self.device):
            return Observation(stop=Stop("error", f"the case cannot be run: {reason}"))
        crew = (
            Crew(self._home, dataclasses.replace(self._hello, stock=True), self._gpus)
            if fresh
            else self._crew
        )
        try:
            seen = crew.run(case)
        finally:
            if fresh:
                crew.dismiss()
        wanted = getattr(case, "compilation", None)
        if wanted and not seen.stop:
            seen.stop = self._compiler.first_failure(seen.specialisations, wanted)
        elif seen.stop and seen.stop.ask_compiler:
            stop = seen.stop
            if not self._compiler.first_failure(seen.specialisations, Compilation(stop.signature)):
                seen.stop = Stop("error", f"Triton's interpreter cannot run {stop.message}", trace=stop.trace)
        if seen.stop and seen.stop.kind == "does-not-compile":
            seen.stop = compilation.unless_triton_is_too_old(seen.stop, self.environment()["triton"])
        return seen

    def evaluate(self, case: Case, fresh: bool = False) -> Outcome:
        return judge(case, self.observe(case, fresh))

    def confirmed(self, case: Case) -> Outcome:
        """Like `evaluate`, but a finding counts only as far as a fresh worker shows it too."""
        first = self.evaluate(case)
        if not first.discrepancies:
            return first
        second = self.evaluate(case, fresh=True)
        if second.discrepancies:
            return second
        return Outcome("error", reason=not_recurring(first.discrepancies[0]))

    def rest(self) -> None:
        """Gives back the memory of the compiler, which only one property needs."""
        self._compiler.close()

    def close(self) -> None:
        self._crew.dismiss()
        self._compiler.close()


@contextlib.contextmanager
def evaluator(target: Target, device: str = "cpu", launcher: Sequence[str] = ()) -> Iterator[Evaluator]:
    with (
        nursery(target.root, device, launcher) as home,
        contextlib.closing(Evaluator(target, device, home)) as made,
    ):
        yield made
