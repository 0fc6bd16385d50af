"""The one way from a case to its verdict."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..cases import limits
from ..cases.observations import Observation, ParsedFlags, Stop
from ..cases.types import ArchitectureCase, Case, Compilation
from ..models.family import Config
from .checks.base import Check
from .errors import CannotTest, one_line
from .failures import Failure, Outcome, not_recurring
from .targets import Target
from .workers import compilation
from .workers.gpus import GpuPool, locks_of_this_machine, visible
from .workers.launcher import Variables, fork_server
from .workers.messages import UNWATCHED, Hello, ParseFlags, Read, RunScript, Watching
from .workers.pool import WorkerPool

_CONTROLS_KEPT = 64
# transformers patches its own classes while it loads a model, and `matrix` judges in several threads.
_USING_TRANSFORMERS = threading.Lock()


def judge(case: Case, seen: Observation) -> Outcome:
    """Whatever was seen before a stop still counts."""
    outcome = Outcome(stand_ins=seen.stand_ins, launches=seen.launches, specialisations=seen.specialisations)
    outcome.graph_replays = seen.graph_replays
    assert isinstance(case.kind, Check)
    with _USING_TRANSFORMERS if case.kind.whole_model else contextlib.nullcontext():
        case.kind.judge(case, seen, outcome)
    if stop := seen.stop:
        when = "" if stop.step is None else f", step {stop.step}"
        details = (f"rank {stop.rank}{when}: {one_line(stop.message)}", stop.adapter, stop.rank, stop.step)
        if stop.kind in ("refused", "absent", "error"):
            outcome.verdict, outcome.reason, outcome.trace = stop.kind, stop.message, stop.trace
            outcome.environment_mismatch = stop.environment_mismatch
            outcome.symbol, outcome.bridge = stop.symbol, stop.bridge
        else:
            outcome.failures.append(Failure(stop.kind, stop.locus, *details, trace=stop.trace))
        if stop.kind == "refused":
            outcome.refusal = Failure("refusal", stop.locus, *details, trace=stop.trace)
    # The same fault shows on every rank and in every layer. Its first sighting says it all.
    distinct = {(found.key, found.adapter): found for found in reversed(outcome.failures)}
    outcome.failures = [
        replace(found, warnings=tuple(seen.warnings))
        for found in outcome.failures
        if distinct[found.key, found.adapter] is found
    ]
    if outcome.failures:
        outcome.verdict = "finding"
    return outcome


def _unless_lora_plays_no_part(case: Case, outcome: Outcome, control: Outcome) -> Outcome:
    if control.verdict == "pass":
        return outcome
    if not control.failures:
        return control
    found = control.failures[0]
    # Wrong values from the base model put the reference in doubt. A stop or an abort is not the reference's.
    gives_no_answer = found.is_stop or found.locus.aspect == "generate fails"
    return Outcome(
        "absent" if gives_no_answer or case.kind.may_lack_a_base_model else "error",
        reason=f"the engine fails without LoRA too: {found.kind} at {found.signature}: {one_line(found.message)}",
        trace=found.trace,
        stand_ins=outcome.stand_ins,
        resolved=outcome.resolved,
    )


class Evaluator:
    def __init__(
        self,
        target: Target,
        device: str,
        home: Path,
        index: int = 0,
        hello: Hello | None = None,
        watching: Watching = UNWATCHED,
    ) -> None:
        """`home` is a fork server's folder, and `index` tells apart the evaluators that share it."""
        self.target, self.device = target, device
        self._home, self._hello = home, hello or Hello()
        self._gpus = GpuPool(locks_of_this_machine(), index, visible()) if device == "cuda" else None
        self._pool = WorkerPool(home, self._hello, self._gpus)
        # A worker that has started an engine has undone stand-ins that other cases need. By `Hello.stock`.
        self._engine_pools = {
            stock: WorkerPool(
                home,
                dataclasses.replace(self._hello, stock=stock or self._hello.stock, forks_engines=True),
                self._gpus,
            )
            for stock in (False, True)
        }
        self._script_pool = WorkerPool(home, Hello(forks_engines=True))
        self._pools_by_variables: dict[Variables, WorkerPool] = {}
        self._servers, self._watching = contextlib.ExitStack(), watching
        self._compiler = compilation.Compiler(target.root)
        # While a case shrinks, many of its relatives have one control.
        self._controls = functools.lru_cache(_CONTROLS_KEPT)(lambda case: judge(case, self.observe(case)))

    def environment(self) -> dict[str, str]:
        return self._pool.take(1)[0].environment

    def _ask(self, pool: WorkerPool, job: object, what: str) -> Any:
        (worker,) = pool.take(1)
        worker.connection.send(job)
        try:
            answer = worker.connection.recv()
        except (EOFError, OSError):
            answer = CannotTest(worker.death(0).message)
        if isinstance(answer, CannotTest):
            raise CannotTest(f"cannot {what}: {answer}")
        return answer

    def parse_flags(self, words: Sequence[str]) -> ParsedFlags:
        parsed: ParsedFlags = self._ask(self._pool, ParseFlags(tuple(words)), "ask SGLang to parse the flags")
        return parsed

    def weight_files(self, folder: Path) -> list[Path]:
        job = Read("weight_files", (str(folder.absolute()),))
        return [folder / Path(name).name for name in self._ask(self._pool, job, f"have SGLang read {folder}")]

    def overridden(self, config: Config, overrides: Config) -> Config:
        job = Read("overridden", (config, overrides))
        return dict(self._ask(self._pool, job, "have SGLang apply --json-model-override-args"))

    def run_script(self, path: Path, output: Path, seconds: float) -> int | None:
        """As `lora-conformance python` would. Returns its exit code, or None if time runs out."""
        job = RunScript(str(path), str(output), seconds)
        code: int | None = self._ask(self._script_pool, job, "run the script")
        return code

    def _under(self, variables: Variables) -> WorkerPool:
        """SGLang reads many variables as it is imported, so each set of them needs an import of its own."""
        if variables not in self._pools_by_variables:
            server = fork_server(self.target.root, self.device, watching=self._watching, variables=variables)
            hello = dataclasses.replace(self._hello, forks_engines=True)
            self._pools_by_variables[variables] = WorkerPool(self._servers.enter_context(server), hello)
        return self._pools_by_variables[variables]

    def observe(self, case: Case, fresh: bool = False, sped_up: bool = False) -> Observation:
        """`fresh` runs the case in new workers: unless `sped_up`, on Triton's interpreter as it ships."""
        if reason := limits.excess(case, self.device):
            return Observation(stop=Stop("error", f"the case cannot be run: {reason}"))
        stock = fresh and not sped_up
        if isinstance(case, ArchitectureCase) and case.variables:
            return self._under(case.variables).run(case)
        if case.kind.starts_engine:
            # Every engine is a fresh process.
            return self._engine_pools[stock].run(case)
        hello = dataclasses.replace(self._hello, stock=True) if stock else self._hello
        pool = WorkerPool(self._home, hello, self._gpus) if fresh else self._pool
        try:
            seen = pool.run(case)
        finally:
            if fresh:
                pool.close()
        wanted = getattr(case, "compilation", None)
        if wanted and not seen.stop:
            seen.stop = self._compiler.first_failure(seen.specialisations, wanted)
        elif seen.stop and seen.stop.ask_compiler:
            stop = seen.stop
            if not self._compiler.first_failure(seen.specialisations, Compilation(stop.locus.kernel)):
                seen.stop = Stop("error", f"Triton's interpreter cannot run {stop.message}", trace=stop.trace)
        if seen.stop and seen.stop.kind == "does-not-compile":
            seen.stop = compilation.unless_triton_is_too_old(seen.stop, self.environment()["triton"])
        return seen

    def _judged(self, case: Case, seen: Observation) -> Outcome:
        assert isinstance(case.kind, Check)
        if seen.calls and (yardstick := case.kind.yardstick(case)):
            control = self._controls(yardstick)
            if control.verdict != "pass":
                return _unless_lora_plays_no_part(case, Outcome(), control)
            seen.base_share_of_bound = control.share_of_bound
        return judge(case, seen)

    def evaluate(
        self,
        case: Case,
        fresh: bool = False,
        sped_up: bool = False,
        is_due_to_lora: Callable[[Case, Outcome], bool] = lambda *_: False,
    ) -> Outcome:
        """A case that goes wrong runs again without LoRA, unless the caller knows the answer."""
        seen = self.observe(case, fresh, sped_up)
        outcome = self._judged(case, seen)
        assert isinstance(case.kind, Check)
        is_any_model = case.kind.may_lack_a_base_model
        in_doubt = outcome.failures or (is_any_model and outcome.verdict in ("error", "refused"))
        if in_doubt and (plain := case.kind.without_lora(case)) and not is_due_to_lora(case, outcome):
            control = self._controls(plain)
            # At a start-up, a refusal without LoRA is the answer for the launch.
            unusable = ("error",) if case.kind.allocates_only else ("error", "refused")
            if is_any_model and control.verdict in unusable:
                reason = f"the model cannot run here without LoRA either: {control.reason}"
                return dataclasses.replace(
                    control, verdict="absent", reason=reason, refusal=None, resolved=outcome.resolved
                )
            if is_any_model and control.verdict == "pass" and outcome.wrong_values:
                # The base model may be wrong by little, and have passed by luck.
                seen.base_share_of_bound = control.share_of_bound
                return judge(case, seen)
            return _unless_lora_plays_no_part(case, outcome, control)
        return outcome

    def once(self, case: Case) -> Outcome:
        """In a fresh worker, and with no control."""
        return judge(case, self.observe(case, fresh=True))

    def confirmed(self, case: Case) -> Outcome:
        """Like `evaluate`, but a finding counts only as far as a fresh worker shows it too."""
        first = self.evaluate(case)
        if not first.failures:
            return first
        second = self.evaluate(case, fresh=True)
        if second.failures:
            return second
        return Outcome("error", reason=not_recurring(first.failures[0]))

    def rest(self) -> None:
        """Gives back the memory of the compiler, which only one property needs."""
        self._compiler.close()

    def close(self) -> None:
        for pool in (
            self._pool,
            self._script_pool,
            *self._engine_pools.values(),
            *self._pools_by_variables.values(),
        ):
            pool.close()
        self._servers.close()
        self._compiler.close()


@contextlib.contextmanager
def evaluator(
    target: Target,
    device: str = "cpu",
    launcher: Sequence[str] = (),
    watching: Watching = UNWATCHED,
    hello: Hello | None = None,
) -> Iterator[Evaluator]:
    with (
        fork_server(target.root, device, launcher, watching) as home,
        contextlib.closing(Evaluator(target, device, home, hello=hello, watching=watching)) as made,
    ):
        yield made
