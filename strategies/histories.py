"""A state machine for the life of a server's adapters.

Its rules write a history, and keep track of what may come next. The history then runs on the real
LoRAManager as one case, so that it saves, shrinks and replays like any other.
"""

from collections.abc import Callable

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec.structs import replace

from ..cases.history import History
from ..cases.types import Batch, Case, Flaw, Layout, Load, Mode, Request, ServingCase, Step, Unload
from ..models.registry import SIMPLEST_DENSE, SIMPLEST_MOE
from . import adapters, batches, serving
from .space import Draw, one_in, pick

_FLAWS: tuple[Flaw, ...] = ("missing-file", "rank-too-large", "dora", "added-tokens")


@st.composite
def _servers(draw: Draw) -> ServingCase:
    """More adapters than slots, some of them loaded and some pinned."""
    moe = one_in(draw, 3)
    model = serving.model_for(draw, (SIMPLEST_MOE if moe else SIMPLEST_DENSE,), Layout(), moe)
    server = serving.server_for(draw, serving.BACKENDS if moe else (*serving.BACKENDS, "triton_v2"))
    scope = serving.experts if moe and one_in(draw, 2) else serving.anywhere
    case = serving.with_adapters(draw, "layers", model, Layout(), server, scope, most_sites=2)
    targets = {target for adapter in case.adapters for target in adapter.targets}
    groups = [group for group in adapters.target_groups(model, scope) if group[0] in targets]
    outer = any(adapter.shared_outer for adapter in case.adapters)
    slots, preloaded = pick(draw, (2, 1, 3)), pick(draw, (0, 2, 4))
    drawn = list(case.adapters)
    while len(drawn) < 4:
        adapter = adapters.ordinary(draw, model, groups, server.max_rank, outer, case.tier == "exact")
        drawn.append(adapters.partial(draw, model, adapter, server.max_rank) if one_in(draw, 4) else adapter)
    pinned = pick(draw, range(len(drawn))) if slots > 1 and one_in(draw, 2) else None
    final = tuple(
        replace(a, at_startup=index < preloaded, pinned=index == pinned) for index, a in enumerate(drawn)
    )
    server = replace(
        case.server, slots=slots, eviction=pick(draw, ("lru", "fifo")), declare_shared_outer=outer
    )
    return replace(case, server=server, adapters=final)


class AdapterLife(RuleBasedStateMachine):
    def __init__(self, submit: Callable[[Case], None]) -> None:
        super().__init__()
        self._submit = submit
        self._case: ServingCase | None = None
        self._steps: list[Step] = []
        self._history = History(1, ())

    @initialize(case=_servers())
    def start(self, case: ServingCase) -> None:
        self._case, self._history = case, History(case.server.slots, case.adapters)

    def _take(self, step: Step) -> None:
        self._steps.append(step)
        self._history.apply(step)

    def _loads(self) -> list[Load]:
        """Loads under the adapter's own name, or under one that an unload has freed."""
        freed = [step.adapter for step in self._steps if isinstance(step, Unload)]
        options = [(index, name) for index in range(len(self._history.adapters)) for name in (None, *freed)]
        return [Load(index, name) for index, name in options if self._history.can_load(index, name)]

    def _use(self, load: Load) -> None:
        if self._history.fits([Request(load.adapter)]):
            self._take(Batch((Request(load.adapter),)))

    @precondition(lambda self: self._loads())
    @rule(data=st.data(), use=st.booleans())
    def load(self, data: st.DataObject, use: bool) -> None:
        load = pick(data.draw, self._loads())  # type: ignore[arg-type]
        self._take(load)
        if use:
            self._use(load)

    @precondition(lambda self: self._loads())
    @rule(data=st.data(), flaw=st.sampled_from(_FLAWS))
    def fail_a_load(self, data: st.DataObject, flaw: Flaw) -> None:
        self._take(replace(pick(data.draw, self._loads()), flaw=flaw))  # type: ignore[arg-type]

    @precondition(lambda self: self._history.has_one_slot_left and self._loads())
    @rule(data=st.data())
    def pin_the_last_slot(self, data: st.DataObject) -> None:
        self._take(replace(pick(data.draw, self._loads()), flaw="pins-last-slot"))  # type: ignore[arg-type]

    @precondition(lambda self: self._history.loaded)
    @rule(data=st.data())
    def unload(self, data: st.DataObject) -> None:
        self._take(Unload(pick(data.draw, self._history.loaded)))  # type: ignore[arg-type]

    @precondition(lambda self: self._history.loaded)
    @rule(data=st.data(), mode=st.sampled_from(("decode", "prefill")))
    def run_a_batch(self, data: st.DataObject, mode: Mode) -> None:
        assert self._case
        self._take(batches.batch(data.draw, self._case.model, self._history, mode))  # type: ignore[arg-type]

    @precondition(lambda self: len(self._history.loaded) > 1)
    @rule()
    def fill_the_pool(self) -> None:
        for index in self._history.loaded:
            self._use(Load(index))

    def teardown(self) -> None:
        if self._case and any(isinstance(step, Batch) for step in self._steps):
            self._submit(replace(self._case, steps=tuple(self._steps)))
