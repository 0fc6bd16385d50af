"""Draws what an engine's clients do, and when."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import (
    Abort,
    Control,
    Engine,
    EngineCase,
    Event,
    EveryRoute,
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
from . import crowds, engine, quantized, serving
from .clients import Clients
from .space import Draw, one_in, pick

Scene = Callable[[Clients], list[Event]]
_REQUESTS = (Clients.single, Clients.batch, Clients.crowd, Clients.crowd, Clients.same_prompt)
_TROUBLE = (Clients.interrupted, Clients.interrupted, Clients.bad_request, Clients.crowd)
_CHANGES = (Clients.load, Clients.unload, Clients.unload, Clients.reload, Clients.batch)
_ANYTHING = (*_REQUESTS, *_TROUBLE, *_CHANGES, Clients.rl_step)


def _with_history(draw: Draw, case: EngineCase, scenes: Sequence[Scene], count: int) -> EngineCase:
    """One scene in four is of any kind, so that every two kinds meet."""
    clients = Clients(draw, case)
    steps = clients.first_loads()
    for number in range(count):
        steps += pick(draw, _ANYTHING if number and one_in(draw, 4) else scenes)(clients)
    return replace(case, steps=tuple(steps))


def _with_engine(case: EngineCase, **settings: Any) -> EngineCase:
    return replace(case, engine=replace(case.engine, **settings))


@st.composite
def busy_engines(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.server(draw), _REQUESTS, pick(draw, (3, 2, 4)))


@st.composite
def troubled_engines(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.server(draw), _TROUBLE, pick(draw, (2, 3)))


@st.composite
def changing_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw)
    if one_in(draw, 3):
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
    scenes = (Clients.rl_step, Clients.rl_step, Clients.rl_step, Clients.versions)
    return _with_history(draw, engine.server(draw), scenes, pick(draw, (1, 2)))


@st.composite
def sleeping_engines(draw: Draw) -> EngineCase:
    case = engine.any_backend(draw) if one_in(draw, 4) else engine.server(draw)
    case = _with_engine(case, memory_saver=pick(draw, ("discards", "backs-up")))
    return _with_history(draw, case, (Clients.sleep,), pick(draw, (1, 2)))


@st.composite
def quantized_training_engines(draw: Draw) -> EngineCase:
    return _with_history(draw, quantized.updatable_engine(draw), (Clients.new_weights,), 1)


@st.composite
def copying_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw)
    slots, plain = (
        pick(draw, (2, 1, 2)),
        replace(case.adapters[0], pinned=False, source="safetensors", at_startup=True),
    )
    case = replace(case, server=replace(case.server, slots=slots), adapters=(plain,) * (slots + 1))
    case = _with_engine(case, overlap_loading=True, host_slots=2 * slots, copy_takes=pick(draw, (2, 1)))
    return _with_history(draw, case, (Clients.interrupted_copy,), pick(draw, (1, 2)))


@st.composite
def engines_with_a_session(draw: Draw) -> EngineCase:
    case = _with_engine(engine.server(draw), kv_tokens=512, streaming_session=one_in(draw, 2))
    clients = Clients(draw, case)
    turns = [call for _ in range(pick(draw, (3, 4, 5))) for call in clients.turn()]
    return replace(case, steps=(*clients.first_loads(), *turns))


@st.composite
def decode_servers(draw: Draw) -> EngineCase:
    case = engine.server(draw)
    on_the_mlp = tuple(replace(one, targets=("gate_proj", "up_proj", "down_proj")) for one in case.adapters)
    settings = Engine(role="decodes", overlap_scheduler=case.engine.overlap_scheduler)
    case = replace(case, adapters=on_the_mlp, engine=settings)
    case = _with_history(draw, case, (Clients.crowd, Clients.batch, Clients.starving, Clients.unload), 1)
    steps = (replace(e, scores_prompt=False, samples=1) if isinstance(e, Generate) else e for e in case.steps)
    return replace(case, steps=tuple(steps))


@st.composite
def crowded_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw, backend=pick(draw, ("torch_native", "csgmv", "triton", "triton_v2")))
    askers = crowds.askers(draw)
    count = len(set(askers) - {None})
    first = replace(
        case.adapters[0], targets=("o_proj",), pinned=False, at_startup=True, source="safetensors"
    )
    prompts = tuple(Prompt(asker, 2 + position % 3, position % 2) for position, asker in enumerate(askers))
    return replace(
        case,
        server=replace(case.server, slots=pick(draw, (count + 1, count + 1, count // 2))),
        adapters=(first,) * count,
        steps=(Generate(prompts, 2),),
        engine=Engine(
            kv_tokens=4096, most_running=len(askers), overlap_scheduler=case.engine.overlap_scheduler
        ),
    )


@st.composite
def tiered_engines(draw: Draw) -> EngineCase:
    case = _with_engine(engine.server(draw), prefix_cache=pick(draw, ("file", "host", "file")))
    return _with_history(draw, case, (Clients.same_prompt, Clients.same_prompt, Clients.reload), 3)


@st.composite
def speculating_engines(draw: Draw) -> EngineCase:
    case = engine.server(draw, backend=pick(draw, ("torch_native", "triton", "csgmv")))
    settings = replace(case.engine, drafts=pick(draw, (2, 3)), mixed_chunk=False, page_size=1, kv_tokens=512)
    return _with_history(draw, replace(case, engine=settings), (Clients.crowd, Clients.batch), 1)


@st.composite
def engines_on_any_backend(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.any_backend(draw), _ANYTHING, 1)


@st.composite
def engines_on_two_ranks(draw: Draw) -> EngineCase:
    return _with_history(draw, engine.two_ranks(draw), _ANYTHING, 1)


@st.composite
def ranks_short_of_slots(draw: Draw) -> EngineCase:
    scenes = (Clients.starving, Clients.starving, Clients.starving, Clients.crowd)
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


@st.composite
def servers_asked_on_every_route(draw: Draw, role: Literal["generates", "embeds"]) -> EngineCase:
    """An adapter is named in each way: one from the start-up, one that came late, and one that is not there."""
    case = engine.server(draw)
    first = replace(case.adapters[0], source="safetensors", pinned=False, at_startup=True)
    calls = [
        EveryRoute(adapter, naming, streamed=one_in(draw, 3))
        for naming in ("field", "suffix", "bare")
        for adapter in (pick(draw, (0, 1)), 2)
    ]
    steps = (TimedLoad(1), *draw(st.permutations(calls)))
    settings = Engine(http_workers=1, role=role, overlap_scheduler=case.engine.overlap_scheduler)
    return replace(case, adapters=(first, replace(first, at_startup=False)), steps=steps, engine=settings)
