"""What an engine owes each call, given the calls before it and those that ran beside it."""

import itertools
import math
from collections.abc import Iterator

from ....cases import events
from ....cases.activations import BASE
from ....cases.adapter_files import adapter_name
from ....cases.engine_facts import is_too_long, turns_with_another_adapter
from ....cases.observations import Call, Locus
from ....cases.types import (
    Abort,
    Control,
    EngineCase,
    Event,
    EveryRoute,
    Generate,
    Load,
    Memory,
    Prompt,
    Unload,
    Update,
)
from ...failures import Failure

_AT_STARTUP = Call(-1, frozenset(), ended=-1)


def _end(call: Call) -> float:
    return math.inf if call.ended is None else call.ended


def _names(event: Event) -> set[int]:
    if isinstance(event, Generate):
        return {prompt.adapter for prompt in event.prompts if prompt.adapter is not None}
    if isinstance(event, Load | Unload):
        return {events.name_index(event)}
    return {event.adapter} if isinstance(event, EveryRoute) and event.adapter is not None else set()


class Obligations:
    """A name is given by the index of the adapter that it comes from."""

    def __init__(self, case: EngineCase, calls: dict[int, Call]) -> None:
        self.case, self.calls, self.history = case, calls, events.whole_history(case)
        has_lora = not case.engine.without_lora
        # Those that have not failed.
        self._loads = [
            (Load(i), _AT_STARTUP) for i, a in enumerate(case.adapters) if a.at_startup and has_lora
        ]
        self._loads += [(e, call) for e, call in self._made() if isinstance(e, Load) and call.error is None]

    def _made(self) -> list[tuple[Event, Call]]:
        return [(self.history[step], call) for step, call in self.calls.items()]

    def _beside(self, step: int) -> dict[int, Event]:
        own = self.calls[step]
        return {
            other: self.history[other]
            for other, call in self.calls.items()
            if other != step and call.started < _end(own) and own.started < _end(call)
        }

    def _latest_loads(self, name: int, call: Call) -> list[tuple[Load, Call]]:
        loads = [
            (e, made) for e, made in self._loads if events.name_index(e) == name and made.started < _end(call)
        ]
        done = [made for _, made in loads if _end(made) < call.started]
        return [(e, made) for e, made in loads if not any(_end(made) < later.started for later in done)]

    def adapters_for(self, step: int, prompt: Prompt) -> list[int]:
        """The adapters that may serve the prompt. A request beside a reload of its name may get either."""
        if prompt.adapter is None:
            return [BASE]
        loads = self._latest_loads(prompt.adapter, self.calls[step])
        if loads and self.case.engine.folder_for_each_name:
            # A load that was turned down has written its weights all the same, and a reload would read them.
            since = min(made.started for _, made in loads)
            loads += [
                (e, made)
                for e, made in self._made()
                if isinstance(e, Load) and events.name_index(e) == prompt.adapter and not e.flaw
                if since < made.started < _end(self.calls[step])
            ]
        return list(dict.fromkeys(e.adapter for e, _ in loads))

    def earlier_turns(self, step: int) -> dict[int, Generate]:
        """By step, the turns that a request goes on from."""
        turns = {
            n: e for n, e in enumerate(self.history[: step + 1]) if isinstance(e, Generate) and e.in_session
        }
        return {n: e for n, e in turns.items() if step in turns and n < step and self.calls[n].is_answered}

    def weight_updates(self, step: int) -> int | None:
        """How many a request comes after. None if it may rightly meet old and new weights together."""
        own = self.calls[step]
        updates = [call for e, call in self._made() if isinstance(e, Update) and call.started < _end(own)]
        if not updates:
            return 0
        first_start, last_end = min(call.started for call in updates), max(map(_end, updates))
        one_by_one = all(_end(earlier) < later.started for earlier, later in itertools.pairwise(updates))
        is_cached = any(isinstance(e, Generate) and call.started < last_end for e, call in self._made())
        is_flushed = any(
            isinstance(e, Control) and e.action == "flush" and call.error is None
            for e, call in self._made()
            if last_end < call.started and _end(call) < own.started
        )
        cache = self.case.engine.prefix_cache
        # A flush does not reach the hierarchical cache's files.
        is_clean = (is_flushed and cache != "file") or not is_cached or cache == "none"
        succeeded = all(call.error is None for call in updates)
        return (
            len(updates)
            if first_start < last_end < own.started and one_by_one and is_clean and succeeded
            else None
        )

    def _pinned(self, call: Call) -> set[int]:
        names = {events.name_index(load) for load, _ in self._loads}
        return {
            n
            for n in names
            if any(self.case.adapters[e.adapter].pinned for e, _ in self._latest_loads(n, call))
        }

    def _may_be_evicted(self, step: int) -> bool:
        names = {events.name_index(load) for load, _ in self._loads}
        slots = self.case.engine.host_slots
        return bool(slots) and len(names) > slots and any(map(_names, self._beside(step).values()))

    def _is_evicted(self, name: int, call: Call) -> bool:
        """Loaded from a folder and not unloaded since, so that a request brings it back."""
        loads = self._latest_loads(name, call)
        on_disk = all(self.case.adapters[e.adapter].source in ("safetensors", "bin") for e, _ in loads)
        unloads = [made for e, made in self._made() if isinstance(e, Unload) and e.adapter == name]
        is_unloaded = any(
            made.started < _end(call) and _end(made) > load.started for made in unloads for _, load in loads
        )
        has_returned = all(_end(load) < call.started for _, load in loads)
        return bool(loads) and on_disk and has_returned and not is_unloaded

    def is_interrupted(self, step: int) -> bool:
        for other, event in self._beside(step).items():
            if isinstance(event, Abort) and (
                event.back is None or step in events.aborted_steps(self.case, other)
            ):
                return True
            if isinstance(event, Control) and event.action == "pause-abort":
                return True
        return False

    def fits(self, event: Generate) -> bool:
        return not any(is_too_long(self.case, event, prompt) for prompt in event.prompts)

    def _must_serve(self, step: int, event: Generate) -> bool:
        call, names, beside = self.calls[step], _names(event), self._beside(step).values()
        if self.is_interrupted(step) or not self.fits(event) or self._may_be_evicted(step):
            return False
        if any(isinstance(other, Unload) and other.adapter in names for other in beside):
            return False
        if step in turns_with_another_adapter(self.case):
            # The session's keys and values may be of no use to it.
            return False
        missing = {name for name in names if adapter_name(name) not in call.before}
        if not missing:
            return True
        has_room = len(names | self._pinned(call)) <= self.case.engine.host_slots
        return has_room and all(self._is_evicted(name, call) for name in missing)

    def _verdict_on_load(self, step: int, event: Load) -> bool | None:
        call, name, engine = self.calls[step], events.name_index(event), self.case.engine
        if event.flaw:
            return False
        if any(name in _names(other) for other in self._beside(step).values()) or self._may_be_evicted(step):
            return None
        if adapter_name(name) in call.before:
            return False
        if self.case.adapters[event.adapter].strays:
            return None
        is_alone = not any(map(_names, self._beside(step).values()))
        others = {n for n in self._pinned(call) - {name} if adapter_name(n) in call.before or not is_alone}
        pinned = len(others) + self.case.adapters[event.adapter].pinned
        # SGLang keeps one slot for the base model and the adapters that are not pinned.
        return (
            True
            if pinned < self.case.server.slots and len(others) < (engine.host_slots or math.inf)
            else None
        )

    def should_succeed(self, step: int) -> bool | None:
        """None if either is right."""
        event, call = self.history[step], self.calls[step]
        if isinstance(event, Generate):
            return True if self._must_serve(step, event) else None
        if isinstance(event, Load):
            return self._verdict_on_load(step, event)
        if isinstance(event, Unload):
            is_contested = any(event.adapter in _names(other) for other in self._beside(step).values())
            if is_contested or self._may_be_evicted(step):
                return None
            return True if adapter_name(event.adapter) in call.before else None
        return True if isinstance(event, Update | Memory) and not self._beside(step) else None

    def _wrong_registry(self, step: int) -> Iterator[str]:
        event, call, slots = self.history[step], self.calls[step], self.case.engine.host_slots
        if call.reported is not None and call.reported != call.after:
            yield f"it lists {sorted(call.reported)} as loaded, and the registry holds {sorted(call.after)}"
        if any(map(_names, self._beside(step).values())):
            return
        named = set(map(adapter_name, _names(event)))
        pinned, is_unload = set(map(adapter_name, self._pinned(call))), isinstance(event, Unload)
        may_come = named if isinstance(event, Generate | EveryRoute) or call.error is None else set()
        may_go = named if is_unload else set()
        if slots and len(call.before | named) > slots and not is_unload:
            may_go = set(call.before - pinned)
        if came := call.after - call.before - may_come:
            yield f"{min(came)} has been registered"
        if gone := call.before - call.after - may_go:
            yield f"{min(gone)} is no longer registered"
        if call.error is None and is_unload and named & call.after:
            yield f"{min(named)} is still registered"
        if (
            call.error is None
            and isinstance(event, Load)
            and self.should_succeed(step)
            and not named <= call.after
        ):
            yield f"{min(named)} has not been registered"
        if slots and len(call.after) > slots and call.error is None and len(call.after) > len(call.before):
            yield f"the host holds {len(call.after)} adapters, and has room for {slots}"

    def failures(self, step: int) -> Iterator[Failure]:
        """What is wrong with a call that has returned, apart from its values."""
        event, call, expected = self.history[step], self.calls[step], self.should_succeed(step)
        what = type(event).__struct_config__.tag
        error = call.error or next((reply.aborted for reply in call.replies if reply.aborted), call.error)

        def failure(aspect: str, message: str) -> Failure:
            return Failure("wrong-state", Locus(aspect=aspect), f"step {step} ({what}): {message}", step=step)

        if call.exception:
            yield failure(f"{what} raises", f"{call.error}")
        elif error is not None and expected:
            yield failure(f"{what} fails", f"it is valid, and fails with: {error}")
        elif error is None and expected is False:
            yield failure(f"{what} succeeds", "it ought to have been turned down")
        elif error == "":
            yield failure(f"{what} fails without a message", "it fails without a message")
        for complaint in self._wrong_registry(step):
            yield failure("loaded adapters", complaint)
