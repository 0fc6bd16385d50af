"""Draws the scenes of an engine's history: a few calls that belong together, and their timing."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from ..cases.types import (
    Abort,
    Control,
    EngineCase,
    Event,
    Flaw,
    Generate,
    Memory,
    MemoryTag,
    Prompt,
    TimedLoad,
    TimedUnload,
    TimedUpdate,
    Timing,
)
from .space import Draw, one_in, pick, some

_IDLE = Timing()


class Clients:
    """Each public method draws a scene. Names are drawn from the adapters seen last."""

    def __init__(self, draw: Draw, case: EngineCase) -> None:
        self._draw, self._case = draw, case
        self._names = range(len(case.adapters))
        self._recent = 0

    def _soon(self) -> Timing:
        draw = self._draw
        if one_in(draw, 3):
            return Timing(0, pick(draw, (0, 0, 1, 2, 3)))
        return Timing(pick(draw, (1, 1, 2, 3, 5)))

    def _when(self) -> Timing:
        return _IDLE if one_in(self._draw, 3) else self._soon()

    def _name(self) -> int:
        if one_in(self._draw, 2):
            self._recent = pick(self._draw, self._names)
        return self._recent

    def _prompt(self, adapter: int | None) -> Prompt:
        return Prompt(adapter, pick(self._draw, (5, 2, 9, 14)), pick(self._draw, (0, 0, 0, 1)))

    def _request(self, adapters: Sequence[int | None], after: Timing) -> Generate:
        draw = self._draw
        return Generate(
            tuple(map(self._prompt, adapters)),
            new_tokens=pick(draw, (2, 1, 4, 8)),
            samples=2 if one_in(draw, 8) else 1,
            streamed=one_in(draw, 3),
            scores_prompt=one_in(draw, 4),
            after=after,
        )

    def single(self) -> list[Event]:
        return [self._request([None if one_in(self._draw, 5) else self._name()], self._when())]

    def batch(self) -> list[Event]:
        askers = [
            pick(self._draw, (self._name(), *self._names, None)) for _ in range(pick(self._draw, (2, 3, 3)))
        ]
        return [self._request(askers, self._when())]

    def crowd(self) -> list[Event]:
        """A request for each adapter, close together, so that they compete for the slots and the KV pool."""
        first = pick(self._draw, self._names)
        return [self._request([(first + i) % len(self._names)], self._soon()) for i in self._names]

    def starving(self) -> list[Event]:
        """Long requests take every slot. The last adapter waits, and the others' requests keep coming."""
        *holders, starved = self._names

        def request(adapters: Sequence[int], after: Timing) -> Generate:
            return Generate(tuple(Prompt(adapter, 2) for adapter in adapters), 8, after=after)

        later = [request([pick(self._draw, holders)], Timing(1)) for _ in range(4)]
        return [request(holders, _IDLE), request([starved], Timing(pick(self._draw, (1, 2, 3)))), *later]

    def same_prompt(self) -> list[Event]:
        """One prompt for two askers, the second of whom must not get the first's keys and values."""
        draw, name = self._draw, self._name()
        first, second = pick(draw, ((name, None), (name, (name + 1) % len(self._names)), (None, name)))
        prompt = Prompt(first, pick(draw, (9, 14)), pick(draw, (0, 1)))
        again = replace(prompt, adapter=second, cache_key=pick(draw, ("none", "word", "id")), key_of=name)
        if again.cache_key == "word" and one_in(draw, 2):
            prompt = replace(prompt, cache_key="word", key_of=name)
        flush = (
            [Control("flush")] if one_in(draw, 2 if self._case.engine.prefix_cache == "file" else 8) else []
        )
        return [Generate((prompt,), 2, after=self._when()), *flush, Generate((again,), 2)]

    def bad_request(self) -> list[Event]:
        draw, settings = self._draw, self._case.engine
        good = self._prompt(self._name())
        too_long = pick(draw, (settings.context + 1, min(settings.context, settings.kv_tokens) - 2))
        bad = replace(good, adapter=len(self._names)) if one_in(draw, 3) else replace(good, tokens=too_long)
        prompts = pick(draw, ((bad,), (bad,), (good, bad), (bad, good)))
        return [Generate(prompts, pick(draw, (1, 4)), after=self._when())]

    def interrupted(self) -> list[Event]:
        draw = self._draw
        requests = pick(draw, (self.single, self.single, self.batch, self.crowd))()
        back = None if one_in(draw, 6) else pick(draw, range(len(requests)))
        return [*requests, Abort(back, hangs_up=one_in(draw, 3), after=self._soon())]

    def load(self) -> list[Event]:
        draw, index = self._draw, self._name()
        flaws: tuple[Flaw, ...] = ("rank-too-large", "dora")
        if self._case.adapters[index].source == "safetensors":
            flaws += ("missing-file", "added-tokens")
        return [TimedLoad(index, flaw=pick(draw, flaws) if one_in(draw, 3) else None, after=self._when())]

    def unload(self) -> list[Event]:
        """An unload beside a request for the adapter, before or after it."""
        name = self._name()
        askers = [name, pick(self._draw, (*self._names, None))][: pick(self._draw, (1, 2))]
        if one_in(self._draw, 3):
            return [TimedUnload(name, after=self._when()), self._request(askers, self._soon())]
        return [self._request(askers, self._when()), TimedUnload(name, after=self._soon())]

    def _swap(self, name: int, after: Timing) -> list[Event]:
        other = (name + pick(self._draw, (1, 1, 0))) % len(self._names)
        return [TimedUnload(name, after=after), TimedLoad(other, name_of=name, after=self._when())]

    def reload(self) -> list[Event]:
        """The same request before and after other weights take its adapter's name."""
        name = self._name()
        request = self._request([name], self._when())
        return [request, *self._swap(name, self._when()), replace(request, after=self._when())]

    def versions(self) -> list[Event]:
        """One name gets new weights again and again, and each version is served."""
        name, calls = self._name(), list[Event]()
        request = Generate((self._prompt(name),), 2)
        for version in range(1, pick(self._draw, (4, 7, 13))):
            calls += [TimedUnload(name), TimedLoad((name + version) % len(self._names), name), request]
        return [request, *calls]

    def interrupted_copy(self) -> list[Event]:
        """The other adapters take the slots. The one that is then asked for is given up while it is copied in."""
        draw, name = self._draw, self._name()
        others = [self._request([other], _IDLE) for other in self._names if other != name]
        during = Timing(pick(draw, (1, 1, 2, 0, 3)))
        ends: list[Event] = [Abort(hangs_up=one_in(draw, 3), after=during), TimedUnload(name, after=during)]
        asked = self._request([name], self._when())
        return [*others, asked, *some(draw, ends), self._request([self._name()], self._when())]

    def _pause(self) -> Control:
        return Control(pick(self._draw, ("pause-abort", "pause-retract", "pause-in_place")), self._when())

    def _update(self) -> TimedUpdate:
        draw = self._draw
        if one_in(draw, 3):
            return TimedUpdate(from_disk=True)
        return TimedUpdate(pick(draw, (1, 2, 3)), pick(draw, (0, 1, 2)))

    def rl_step(self) -> list[Event]:
        """As a rule the trainer waits for each answer. One that does not makes its next call a little later."""
        draw, name = self._draw, self._name()
        request, pause = self._request([name], self._when()), self._pause()
        update: list[Event] = [self._update()]
        swap = self._swap(name, _IDLE)
        changes: list[Event] = pick(draw, (update, swap, update + swap, []))
        gated = [self._request([self._name()], self._soon())] if one_in(draw, 3) else []
        after = Timing(4) if one_in(draw, 4) else _IDLE
        in_the_pause = [
            replace(call, after=after) for call in (*changes, Control("flush"), Control("continue"))
        ]
        return [request, pause, *gated, *in_the_pause, replace(request, after=_IDLE)]

    def new_weights(self) -> list[Event]:
        """Whole prompts are scored, and for the base model too, whose bound is the narrowest."""
        request = Generate((Prompt(self._name(), 9), Prompt(None, 14, 1)), scores_prompt=True)
        return [self._update(), Control("flush"), request]

    def _groups_of_tags(self, tags: Sequence[MemoryTag]) -> list[tuple[MemoryTag, ...]]:
        left, groups = list(tags), []
        while left:
            groups.append(group := some(self._draw, left))
            left = [tag for tag in left if tag not in group]
        return [()] if groups == [get_args(MemoryTag)] else groups

    def sleep(self) -> list[Event]:
        """The engine gives memory back to the trainer, tag by tag, and may get another adapter meanwhile."""
        draw, name = self._draw, self._name()
        request, tags = self._request([name], self._when()), get_args(MemoryTag)
        released = some(draw, tags) if one_in(draw, 3) else tags
        resumed = tags if one_in(draw, 2) else released
        calls: list[Event] = [Memory("release", group) for group in self._groups_of_tags(released)]
        calls += [Memory("resume", group) for group in self._groups_of_tags(resumed)]
        if one_in(draw, 4):
            calls.insert(pick(draw, (0, len(calls))), Memory("resume", some(draw, tags)))
        if one_in(draw, 2):
            position = pick(draw, range(len(calls) + 1))
            calls[position:position] = [
                replace(call, after=_IDLE) for call in self._swap(self._name(), _IDLE)
            ]
        if self._case.engine.memory_saver == "discards" or one_in(draw, 3):
            calls += [self._update(), Control("flush")]
        if one_in(draw, 2):
            calls = [self._pause(), *calls, Control("continue")]
        return [request, *calls, replace(request, after=_IDLE)]

    def turn(self) -> list[Event]:
        """One turn of the session, perhaps after a request outside it, or after its adapter has been swapped."""
        draw = self._draw
        name = None if one_in(draw, 6) else self._name()
        swap = [replace(call, after=_IDLE) for call in self._swap(self._recent, _IDLE)]
        before: list[Event] = pick(draw, ([], [], [self._request([self._name()], _IDLE)], swap))
        prompt = Prompt(name, pick(draw, (5, 2, 7)), pick(draw, (0, 1)))
        return [*before, Generate((prompt,), pick(draw, (2, 1, 3)), in_session=True)]

    def first_loads(self) -> list[Event]:
        late = [index for index, adapter in enumerate(self._case.adapters) if not adapter.at_startup]
        return [TimedLoad(index, after=self._when()) for index in late if not one_in(self._draw, 6)]
