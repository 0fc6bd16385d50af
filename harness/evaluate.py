"""The one way from a case to its verdict."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from ..cases import limits, server_flags
from ..cases.observations import Observation, ParsedFlags, Stop
from ..cases.types import ArchitectureCase, Case, Compilation, ServingCase
from ..models.family import Config
from .checks import CHECKS
from .checks.base import Blame
from .errors import CannotTest
from .failures import Outcome, not_recurring
from .targets import Target
from .workers import compilation
from .workers.gpus import GpuPool, locks_of_this_machine, visible
from .workers.launcher import Variables, fork_server
from .workers.messages import PROBES, UNWATCHED, Hello, Job, Swap, Watching
from .workers.pool import WorkerPool

_CONTROLS_KEPT = 64


def _variables_of(case: Case) -> Variables:
    if isinstance(case, ServingCase):
        return tuple(server_flags.switched_on(case.server).items())
    return case.variables if isinstance(case, ArchitectureCase) else ()


def judge(case: Case, seen: Observation) -> Outcome:
    """Whatever was seen before a stop still counts."""
    return CHECKS[case.check].judge(case, seen)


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
        self._stack, self._watching = contextlib.ExitStack(), watching
        self._script_pool = self._new_pool(home, Hello(forks_engines=True))
        self._lasting_pool = functools.cache(lambda home, hello: self._new_pool(home, hello, self._gpus))
        self._home_with = functools.cache(self._new_server)
        self._pool = self._lasting_pool(home, self._hello)
        self._compiler = self._stack.enter_context(contextlib.closing(compilation.Compiler(target.root)))
        # While a case shrinks, many of its relatives have one control.
        self._controls = functools.lru_cache(_CONTROLS_KEPT)(lambda case: judge(case, self.observe(case)))

    def environment(self) -> dict[str, str]:
        return self._pool.take(1)[0].environment

    def reached_on_import(self) -> frozenset[int]:
        return self._pool.take(1)[0].reached_on_import

    def _ask(self, pool: WorkerPool, job: Job, what: str) -> Any:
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
        job = Job("parse flags", (tuple(words),))
        return cast(ParsedFlags, self._ask(self._pool, job, "ask SGLang to parse the flags"))

    def as_flags(self, arguments: dict[str, Any]) -> list[str]:
        """For keyword arguments of an Engine."""
        return list(self._ask(self._pool, Job("spell flags", (arguments,)), "ask SGLang for its flags"))

    def weight_files(self, folder: Path) -> list[Path]:
        job = Job("weight files", (str(folder.absolute()),))
        return [folder / Path(name).name for name in self._ask(self._pool, job, f"have SGLang read {folder}")]

    def quantization_methods(self) -> dict[str, str]:
        """The last name of each one's module."""
        return dict(
            self._ask(self._pool, Job("quantization methods", ()), "list SGLang's quantization methods")
        )

    def overridden(self, config: Config, overrides: Config) -> Config:
        job = Job("override", (config, overrides))
        return dict(self._ask(self._pool, job, "have SGLang apply --json-model-override-args"))

    def run_script(self, path: Path, output: Path, seconds: float) -> int | None:
        """Runs a script as `lora-conformance python` would. Returns its exit code, or None if time runs out."""
        job = Job("run script", (str(path), str(output), seconds))
        return cast(int | None, self._ask(self._script_pool, job, "run the script"))

    def _new_pool(self, home: Path, hello: Hello, gpus: GpuPool | None = None) -> WorkerPool:
        return self._stack.enter_context(contextlib.closing(WorkerPool(home, hello, gpus)))

    def _new_server(self, variables: Variables) -> Path:
        """SGLang reads many variables as it is imported, so each set of them needs an import of its own."""
        if not variables:
            return self._home
        probes = (self._home / PROBES).read_bytes()
        server = fork_server(self.target.root, self.device, (), self._watching, variables, probes)
        return self._stack.enter_context(server)

    def _run(self, case: Case, is_fresh: bool, **greeting: Any) -> Observation:
        # A worker that has started an engine has undone stand-ins that other cases need.
        hello = dataclasses.replace(self._hello, forks_engines=case.kind.starts_engine, **greeting)
        home = self._home_with(_variables_of(case))
        if not is_fresh:
            return self._lasting_pool(home, hello).run(case)
        with contextlib.closing(WorkerPool(home, hello, self._gpus)) as pool:
            return pool.run(case)

    def observe(self, case: Case, fresh: bool = False, sped_up: bool = False) -> Observation:
        """`fresh` runs the case in new workers: unless `sped_up`, on Triton's interpreter as it ships."""
        if reason := limits.excess(case, self.device):
            return Observation(stop=Stop("error", f"the case cannot be run: {reason}"))
        stock = self._hello.stock or (fresh and not sped_up)
        if case.kind.starts_engine:
            # Every engine is a fresh process.
            return self._run(case, is_fresh=False, stock=stock)
        seen = self._run(case, fresh, stock=stock)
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

    def evaluate(
        self, case: Case, fresh: bool = False, sped_up: bool = False, is_due_to_lora: Blame = lambda *_: False
    ) -> Outcome:
        """A case that goes wrong runs again without LoRA, unless the caller knows the answer."""
        seen = self.observe(case, fresh, sped_up)
        return CHECKS[case.check].judge_with_controls(case, seen, self._controls, is_due_to_lora)

    def once(self, case: Case) -> Outcome:
        """Runs the case in a fresh worker, and with no control."""
        return judge(case, self.observe(case, fresh=True))

    def with_swap(self, case: Case, swap: Swap) -> Outcome | None:
        """Runs the case with other code in one function. None if that code does not fit."""
        with contextlib.suppress(CannotTest):
            return judge(case, self._run(case, is_fresh=True, swap=swap))
        return None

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
        self._stack.close()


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
