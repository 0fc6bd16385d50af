"""Checks the state of the manager and its pool after each step against what the history implies."""

import itertools
from collections.abc import Iterator, Sequence

from ...cases.history import History
from ...cases.observations import Locus, Observation, PoolState
from ...cases.types import Batch, Load, ServingCase, Step
from ...cases.wording import whose
from ..errors import printable
from ..failures import OTHER_TENSORS, Failure

# An aspect, a message and the adapter at issue.
Complaints = Iterator[tuple[str, str, int | None]]


def _tables(history: History, state: PoolState) -> Complaints:
    loaded = set(history.names)
    for index in sorted(loaded - state.loaded):
        yield "lost adapter", f"{whose(index)} was loaded, and the manager has lost it", index
    for index in sorted(state.mentioned - loaded):
        yield "kept adapter", f"the manager still lists {whose(index)}, which is not loaded", index
    for index in sorted(state.slots.keys() - loaded):
        yield "kept slot", f"{whose(index)} is not loaded, and still holds slot {state.slots[index]}", index
    if state.disputed_slots or len(set(state.slots.values())) < len(state.slots):
        yield "disputed slot", f"the pool's tables disagree about who holds which slot: {state.slots}", None
    if state.pinned not in (None, len(history.pinned)):
        yield (
            "pinned count",
            f"{len(history.pinned)} adapters are pinned, and the manager counts {state.pinned}",
            None,
        )
    if state.stale_routing:
        yield "stale routing", "this DP rank is idle, and keeps the routing of its last batch", None


def _load(case: ServingCase, rank: int, load: Load, state: PoolState) -> Complaints:
    if load.flaw and state.refusal is None:
        yield f"accepted {load.flaw}", f"a load with the flaw {load.flaw} was accepted", load.adapter
    elif state.payloads and not load.flaw and state.payloads != (case.layout.tp, (rank,)):
        sent, opened = state.payloads
        message = f"{sent} payloads were sent to {case.layout.tp} ranks, and this one opened {list(opened)}"
        yield "payloads", message, load.adapter


def _update(state: PoolState) -> Complaints:
    for stage, module, is_wrapper, count in state.visits:
        if count != (0 if is_wrapper else 1):
            what = "wrapper" if is_wrapper else "base layer"
            yield f"{stage} of a {what}", f"{stage} ran {count} times on the LoRA {what} {module}", None


def _residency(history: History, before: PoolState | None, state: PoolState) -> Complaints:
    gone = (before.slots.keys() - state.slots.keys()) & history.names.keys() if before else set()
    for index in sorted(gone & history.pinned):
        yield "evicted pinned", f"{whose(index)} is pinned, and was evicted", index
    if gone and state.free_slots:
        yield "needless eviction", f"{whose(min(gone))} was evicted while a slot is free", min(gone)


def _eviction_order(case: ServingCase, history: History, states: list[PoolState]) -> Complaints:
    """Adapters that came in, or were last used, in one step may go in any order."""

    def asked(step: int) -> set[int | None]:
        return {request.adapter for request in getattr(case.steps[step], "requests", ())}

    def age(index: int) -> int:
        step = len(states) - 2
        while (
            step
            and index in states[step - 1].slots
            and not (case.server.eviction == "lru" and index in asked(step))
        ):
            step -= 1
        return -step

    held = states[-2].slots.keys() & history.names.keys() if len(states) > 1 else set()
    evictable, kept = held - history.pinned - asked(len(states) - 1), states[-1].slots.keys()
    for gone, stayed in itertools.product(sorted(evictable - kept), sorted(evictable & kept)):
        if age(gone) < age(stayed):
            yield (
                "eviction order",
                f"{case.server.eviction} evicted {whose(gone)}, and kept the older {whose(stayed)}",
                gone,
            )


def _complaints(
    case: ServingCase, history: History, rank: int, step: Step, states: list[PoolState]
) -> Complaints:
    *earlier, state = states
    if isinstance(step, Load):
        yield from _load(case, rank, step, state)
        if state.refusal is None and (step.flaw or (state.payloads and not state.payloads[1])):
            return
    elif isinstance(step, Batch):
        yield from _residency(history, earlier[-1] if earlier else None, state)
        yield from _eviction_order(case, history, states)
    yield from _update(state)
    yield from _tables(history, state)


def compare(case: ServingCase, seen: Observation) -> Iterator[Failure]:
    for rank in case.layout.ranks:
        history, states = History(case.server.slots, case.adapters), []
        reported = set()
        for index, step in enumerate(case.steps):
            if (rank, index) not in seen.states:
                break
            history.apply(step)
            states.append(seen.states[rank, index])
            for aspect, message, adapter in _complaints(case, history, rank, step, states):
                if (aspect, adapter) not in reported:
                    reported.add((aspect, adapter))
                    message = f"rank {rank}, after step {index}: {message}"
                    yield Failure("wrong-state", Locus(aspect=aspect), message, adapter, rank, index)
            if getattr(step, "flaw", None) and states[-1].refusal is None:
                # The tables are no longer what the history says.
                break


def compare_strays(case: ServingCase, seen: Observation) -> Iterator[Failure]:
    lost = sorted(
        (index, position) for index, position, _ in seen.strays if (index, position, True) not in seen.strays
    )
    for index in dict.fromkeys(index for index, _ in lost):
        keys = tuple(case.adapters[index].strays[position].key for owner, position in lost if owner == index)
        yield not_in_the_pool(index, keys)


def not_in_the_pool(adapter: int | None, keys: Sequence[str]) -> Failure:
    more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    message = f"{whose(adapter)} was loaded, and no rank's pool holds {printable(keys[0])}{more}"
    return Failure("dropped-weights", OTHER_TENSORS, message, adapter, parts=tuple(keys))
