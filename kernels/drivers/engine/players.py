"""Starts each call of a deployment at its time, and notes how it ends."""

import asyncio
import importlib.util
import itertools
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NoReturn

from ....cases import events
from ....cases.deployment import Deployment
from ....cases.observations import Call, Locus, Observation, Stop
from ....cases.server_flags import Flags
from ....cases.types import Event, Generate, Timing
from ...bridge.features import Absent
from .client import EngineClient
from .processes import Stopped, Stops
from .stepper import Stepper

# The tokenizer manager's longest sleep is 4 s, which is as many iterations.
_IDLE_ITERATIONS = 8
# A case's limits keep its work below this.
_MOST_ITERATIONS = 2000
# Over HTTP there are no iterations to count. A call there takes well under a second.
_MOST_SECONDS = 15
_HTTP_PACKAGES = ("fastapi", "httpx", "opentelemetry", "python_multipart", "starlette", "uvicorn", "uvloop")


def _name_of(event: Event) -> str:
    """The call's name in a case file, which is also that of the client's method."""
    return str(event.__struct_config__.tag)


class _Player(ABC):
    def __init__(
        self,
        calls: tuple[Event, ...],
        client: Any,
        loop: asyncio.AbstractEventLoop,
        stops: Stops,
        seen: Observation,
    ) -> None:
        self._calls = calls
        self._client, self._loop, self._stops, self._seen = client, loop, stops, seen
        self._clock = itertools.count()
        self._tasks: list[asyncio.Task[None]] = []
        self._started: tuple[Event, ...] = ()

    @abstractmethod
    def _wait(self, timing: Timing) -> None: ...

    async def _call(self, step: int, event: Event) -> None:
        made = self._seen.calls[step] = Call(next(self._clock), self._client.loaded())
        try:
            await getattr(self._client, _name_of(event))(step, event, made)
        except asyncio.CancelledError:
            made.error = "the client hung up"
        except Exception as error:
            made.error, made.exception = self._stops.answer_to(error)
        made.ended, made.after = next(self._clock), self._client.loaded()

    def _unfinished(self) -> list[int]:
        for task in self._tasks:
            if task.done():
                task.result()
        if self._stops.first():
            raise Stopped
        return [step for step, task in enumerate(self._tasks) if not task.done()]

    def _hang(self, step: int, evidence: str) -> NoReturn:
        name = _name_of(self._started[step])
        message = f"the {name} of step {step} does not return: {evidence}"
        raise Stopped(Stop("hang", message, locus=Locus(aspect=f"{name} never returns")))

    def play(self) -> None:
        self._stops.note_start()
        for step, event in enumerate(self._calls):
            self._wait(event.after)
            self._stops.step, self._started = step, self._calls[: step + 1]
            self._tasks.append(self._loop.create_task(self._call(step, event)))
        self._wait(Timing())


class SteppedPlayer(_Player):
    def __init__(
        self, deployment: Deployment, defaults: Flags, folder: Path, stops: Stops, seen: Observation
    ) -> None:
        self._stepper = Stepper(folder, seen)
        client = EngineClient(deployment, defaults, folder)
        super().__init__(deployment.calls, client, self._stepper.loop, stops, seen)
        self._stepper.take_over(deployment.flags.get("attn_dp_size", 1) * deployment.flags.get("dp_size", 1))

    def _until_idle(self) -> None:
        """While the engine is paused, a request rightly waits. A trainer waits for any other call to return."""
        idle = 0
        for _ in range(_MOST_ITERATIONS):
            idle = 0 if self._stepper.iterate() else idle + 1
            if idle >= (_IDLE_ITERATIONS if self._unfinished() else 1):
                break
        waiting = self._unfinished()
        if waiting and not idle:
            self._hang(waiting[0], f"the engine is still busy after {_MOST_ITERATIONS} iterations")
        if events.is_paused_after(self._started):
            waiting = [step for step in waiting if not isinstance(self._started[step], Generate)]
        if waiting:
            self._hang(waiting[0], f"nothing has happened for {idle} iterations")

    def _wait(self, timing: Timing) -> None:
        if timing.iterations is None:
            self._until_idle()
        for _ in range(timing.iterations or 0):
            self._stepper.iterate()
        for _ in range(timing.turns):
            self._stepper.loop.turn()


class HttpPlayer(_Player):
    def __init__(
        self, deployment: Deployment, defaults: Flags, folder: Path, stops: Stops, seen: Observation
    ) -> None:
        if missing := [name for name in _HTTP_PACKAGES if not importlib.util.find_spec(name)]:
            raise Absent(
                f'the HTTP server needs {missing[0]}: in the suite\'s folder, run pip install ".[http]"',
                is_environment=True,
            )
        from .http import HttpClient

        client = HttpClient(deployment, defaults, folder, seen)
        super().__init__(deployment.calls, client, asyncio.SelectorEventLoop(), stops, seen)

    def _wait(self, timing: Timing) -> None:
        if timing.iterations is None and self._tasks:
            self._loop.run_until_complete(asyncio.wait(self._tasks, timeout=_MOST_SECONDS))
            if waiting := self._unfinished():
                self._hang(waiting[0], f"it has taken {_MOST_SECONDS} s")
