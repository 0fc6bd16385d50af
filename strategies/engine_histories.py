"""Draws what an engine's clients do, and when."""

from collections.abc import Callable, Sequence

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import (
    Abort,
    Control,
    EngineCase,
    Event,
    Flaw,
    Generate,
    Layout,
    Prompt,
    Stray,
    TimedLoad,
    TimedUnload,
    TimedUpdate,
    Timing,
)
from ..models.registry import FAMILIES
from . import engine, serving
from .space import Draw, one_in, pick

_IDLE = Timing()


class _Clients:
    """Each method draws a few calls that belong together. Names are drawn from the adapters seen last."""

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

    def rl_step(self) -> list[Event]:
        draw, name = self._draw, self._name()
        request = self._request([name], self._when())
        pause = Control(pick(draw, ("pause-abort", "pause-retract", "pause-in_place")), self._when())
        update: list[Event] = [TimedUpdate(pick(draw, (1, 2, 3)), pick(draw, (0, 1, 2)))]
        changes = pick(draw, (update, self._swap(name, _IDLE), []))
        gated = [self._request([self._name()], self._soon())] if one_in(draw, 3) else []
        return [
            request,
            pause,
            *gated,
            *changes,
            Control("flush"),
            Control("continue"),
            replace(request, after=_IDLE),
        ]

    def first_loads(self) -> list[Event]:
        late = [index for index, adapter in enumerate(self._case.adapters) if not adapter.at_startup]
        return [TimedLoad(index, after=self._when()) for index in late if not one_in(self._draw, 6)]


Scene = Callable[[_Clients], list[Event]]
_REQUESTS = (_Clients.single, _Clients.batch, _Clients.crowd, _Clients.crowd, _Clients.same_prompt)
_TROUBLE = (_Clients.interrupted, _Clients.interrupted, _Clients.bad_request, _Clients.crowd)
_CHANGES = (_Clients.load, _Clients.unload, _Clients.unload, _Clients.reload, _Clients.batch)
_ANYTHING = (*_REQUESTS, *_TROUBLE, *_CHANGES, _Clients.rl_step)


def _with_history(draw: Draw, case: EngineCase, scenes: Sequence[Scene], count: int) -> EngineCase:
    """One scene in four is of any kind, so that every two kinds meet."""
    clients = _Clients(draw, case)
    steps = clients.first_loads()
    for number in range(count):
        steps += pick(draw, _ANYTHING if number and one_in(draw, 4) else scenes)(clients)
    return replace(case, steps=tuple(steps))


@st.composite
def busy_engines(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.server(draw), _REQUESTS, pick(draw, (3, 2, 4)))


@st.composite
def troubled_engines(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.server(draw), _TROUBLE, pick(draw, (2, 3)))


@st.composite
def changing_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw)
    if one_in(draw, 5):
        case = engine.with_a_full_host(draw, case)
    return _with_history(draw, case, _CHANGES, pick(draw, (3, 2, 4)))


@st.composite
def engines_with_an_odd_adapter(draw: Draw) -> EngineCase:
    """It comes late, with a tensor for a module that the model lacks, to a server that loads strictly."""
    case = engine.server(draw)
    stray = Stray("base_model.model.model.layers.0.mlp.router.lora_A.weight", (1, case.model.hidden))
    odd = replace(case.adapters[-1], strays=(stray,), at_startup=False)
    server = replace(case.server, strict_loading=True)
    return _with_history(draw, replace(case, server=server, adapters=(*case.adapters[:-1], odd)), _CHANGES, 1)


@st.composite
def training_engines(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.server(draw), (_Clients.rl_step,), pick(draw, (1, 2)))


@st.composite
def tiered_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw)
    case = replace(case, engine=replace(case.engine, prefix_cache=pick(draw, ("file", "host", "file"))))
    return _with_history(draw, case, (_Clients.same_prompt, _Clients.same_prompt, _Clients.reload), 3)


@st.composite
def speculating_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw, backend=pick(draw, ("torch_native", "triton", "csgmv")))
    settings = replace(case.engine, drafts=pick(draw, (2, 3)), mixed_chunk=False, page_size=1, kv_tokens=512)
    return _with_history(draw, replace(case, engine=settings), (_Clients.crowd, _Clients.batch), 1)


@st.composite
def engines_on_any_backend(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.any_backend(draw), _ANYTHING, 1)


@st.composite
def engines_on_two_ranks(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.two_ranks(draw), _ANYTHING, 1)


@st.composite
def ranks_short_of_slots(draw: Draw) -> EngineCase:
    scenes = (_Clients.starving, _Clients.starving, _Clients.starving, _Clients.crowd)
    return _with_history(draw, engine.short_of_slots(draw), scenes, 1)


@st.composite
def seed_contract_cases(draw: Draw) -> EngineCase:
    family = pick(draw, [name for name in engine.MOE_FAMILIES if FAMILIES[name].latent_attention])
    case = engine.server(draw, engine.small_model(family, moe=True), "triton", serving.experts)
    adapter = replace(
        case.adapters[0], shared_outer=True, expert_format="packed", at_startup=False, source="tensors"
    )
    request = Generate((Prompt(0, 5), Prompt(pick(draw, (0, None)), 3, 1)), 2, scores_prompt=True)
    steps = (
        Control(pick(draw, ("pause-abort", "pause-retract", "pause-in_place"))),
        TimedUpdate(pick(draw, (2, 3, 5)), pick(draw, (0, 1, 2))),
        TimedLoad(0),
        Control("flush"),
        Control("continue"),
        request,
    )
    server = replace(case.server, declare_shared_outer=True)
    layout = Layout(2, pick(draw, (1, 2)), 2)
    return engine.all_pinned(replace(case, layout=layout, server=server, adapters=(adapter,), steps=steps))


@st.composite
def http_servers(draw: Draw, workers: int) -> EngineCase:
    case = engine.server(draw)
    first, second = (replace(adapter, source="safetensors", pinned=False) for adapter in case.adapters[:2])
    late = replace(second, at_startup=False, source="tensors" if workers == 1 else "safetensors")
    adapters = (replace(first, at_startup=True), late)

    def prompt(askers: tuple[int | None, ...] = (1, 0, 1, None, 2)) -> Prompt:
        return Prompt(pick(draw, askers), pick(draw, (5, 9)))

    scenes: list[list[Event]] = [
        [Generate((one,), 2, openai=True) for one in (prompt((1, 0)), prompt((None, 2, 1)))],
        [Generate((prompt(), Prompt(0)), 2, streamed=one_in(draw, 2), scores_prompt=True)],
        [Generate((prompt(),), 12, streamed=True), Abort(hangs_up=True, after=Timing(0))],
        [
            TimedUnload(1),
            TimedLoad(0, name_of=1, flaw=pick(draw, (None, "missing-file"))),
            Generate((prompt(),)),
        ],
    ]
    # A server takes long to start and a run has few of them, so each meets every route.
    steps = [TimedLoad(1), *(event for scene in draw(st.permutations(scenes)) for event in scene)]
    settings = replace(case.engine, http_workers=workers, host_slots=0, overlap_loading=False)
    return replace(case, adapters=adapters, steps=tuple(steps), engine=settings)
