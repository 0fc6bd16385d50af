"""What an engine owes a call: either order is right where calls overlap, and only one where they do not."""

import pytest

from lora_conformance.cases.adapter_files import adapter_name
from lora_conformance.cases.observations import Call
from lora_conformance.cases.types import (
    Abort,
    Adapter,
    Control,
    Engine,
    EngineCase,
    Generate,
    Prompt,
    Server,
    TimedLoad,
    TimedUnload,
    TimedUpdate,
)
from lora_conformance.harness.checks.history.calls import Obligations

ASK, UNLOAD, UPDATE, FLUSH = Generate((Prompt(0),)), TimedUnload(0), TimedUpdate(), Control("flush")


def call(started, ended, before=(0,), after=None, error=None):
    names = (
        frozenset(map(adapter_name, indices)) for indices in (before, before if after is None else after)
    )
    return Call(started, *names, ended, error)


def obligations(*made, **settings):
    """Adapter 0 is there at start-up, and adapter 1 is not."""
    events, calls = zip(*made, strict=True)
    case = EngineCase(
        server=Server(slots=1),
        adapters=(Adapter(), Adapter(at_startup=False)),
        steps=events,
        engine=Engine(**settings),
    )
    return Obligations(case, dict(enumerate(calls)))


def complaints(owed):
    return [found.signature for step in owed.calls for found in owed.failures(step)]


HISTORIES = {
    "a valid request fails": ([(ASK, call(0, 1, error="no"))], ["generate fails"]),
    "it fails beside the unload of its adapter": (
        [(UNLOAD, call(0, 3, after=())), (ASK, call(1, 2, error="no"))],
        [],
    ),
    "it fails before that unload": (
        [(ASK, call(0, 1, error="no")), (UNLOAD, call(2, 3, after=()))],
        ["generate fails"],
    ),
    "it is aborted": ([(ASK, call(0, 3, error="aborted")), (Abort(), call(1, 2))], []),
    "another is aborted": (
        [(ASK, call(0, 5, error="aborted")), (ASK, call(1, 4)), (Abort(), call(2, 3))],
        ["generate fails"],
    ),
    "a bad request gets no message": (
        [(Generate((Prompt(1),)), call(0, 1, error=""))],
        ["generate fails without a message"],
    ),
    "a damaged adapter loads": ([(TimedLoad(1, flaw="dora"), call(0, 1, after=(0, 1)))], ["load succeeds"]),
    "a name is loaded twice": ([(TimedLoad(0), call(0, 1))], ["load succeeds"]),
    "a load registers nothing": ([(TimedLoad(1), call(0, 1))], ["loaded adapters"]),
    "a failed load registers its name": (
        [(TimedLoad(1, flaw="dora"), call(0, 1, after=(0, 1), error="no"))],
        ["loaded adapters"],
    ),
    "a load evicts with room to spare": ([(TimedLoad(1), call(0, 1, after=(1,)))], ["loaded adapters"]),
    "an unload leaves the name": ([(UNLOAD, call(0, 1))], ["loaded adapters"]),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_is_judged(name):
    made, expected = HISTORIES[name]
    assert complaints(obligations(*made)) == expected


def test_an_adapter_that_the_host_evicted_must_come_back():
    eviction = (TimedLoad(1), call(0, 1, after=(1,)))
    assert complaints(obligations(eviction, (ASK, call(2, 3, (1,), (0,))), host_slots=1)) == []
    assert complaints(obligations(eviction, (ASK, call(2, 3, (1,), error="no")), host_slots=1)) == [
        "generate fails"
    ]


def test_a_request_may_fail_while_its_adapter_is_still_loading():
    made = (TimedLoad(1), call(0, 3, after=(0, 1))), (Generate((Prompt(1),)), call(1, 2, error="no"))
    assert complaints(obligations(*made, host_slots=2)) == []


@pytest.mark.parametrize(("start", "adapters"), [(3, [0, 1]), (5, [1])])
def test_only_a_request_beside_a_reload_may_get_the_old_weights(start, adapters):
    owed = obligations((UNLOAD, call(0, 1)), (TimedLoad(1, name_of=0), call(2, 4)), (ASK, call(start, 6)))
    assert owed.adapters_for(2, Prompt(0)) == adapters


@pytest.mark.parametrize(
    ("before", "updates"),
    [((), 0), ((UPDATE,), 1), ((ASK, UPDATE), None), ((ASK, UPDATE, FLUSH), 1), ((ASK, FLUSH, UPDATE), None)],
)
def test_values_are_judged_unless_the_cache_may_be_stale(before, updates):
    owed = obligations(*((event, call(2 * step, 2 * step + 1)) for step, event in enumerate((*before, ASK))))
    assert owed.weight_updates(len(before)) == updates


def test_a_flush_leaves_the_file_cache_stale():
    made = ((event, call(2 * step, 2 * step + 1)) for step, event in enumerate((ASK, UPDATE, FLUSH, ASK)))
    assert obligations(*made, prefix_cache="file").weight_updates(3) is None
