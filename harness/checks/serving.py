"""The checks that look into a LoRAManager: its pool, its hooks and its wrapped layers."""

from ...cases.observations import Locus, Observation
from ...cases.types import ServingCase
from ...reference import expected
from ..failures import Outcome
from . import pool_state, tensors


def compare_state(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    """The pool's state must be right, and inputs must stay as they were."""
    outcome.failures += [*pool_state.compare(case, seen), *pool_state.compare_strays(case, seen)]
    # A flawed load that was turned down has had its effect.
    outcome.effective = any(state.refusal for state in seen.states.values())
    for spot in seen.overwritten:
        message = f"{tensors.place(spot)}: {spot.site} wrote to its input"
        outcome.fail("wrong-state", Locus(spot.site, "input"), message, rank=spot.rank, step=spot.step)


def compare_buffer_shapes(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    """The pool's buffers have the shapes that the wrapped layers need."""
    if seen.stop:
        return
    outcome.effective = True
    for spot, wanted in expected.buffer_shapes(case):
        got = seen.shapes.get(spot)
        if got != wanted:
            buffer = f"{tensors.place(spot)}: the {spot.what} buffer of {spot.site}"
            found = f"has shape {list(got)}" if got else "is missing"
            message = f"{buffer} {found}; the layer needs {list(wanted)}"
            outcome.fail("wrong-shape", Locus(spot.site, spot.what), message, rank=spot.rank)


def compare_slots(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    """A loaded slot holds its rank's rows and columns of the adapter."""
    tensors.compare_all(expected.slot_contents(case), seen, outcome)


def compare_graph_buffers(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    """Experts with packed base weights get the same graph buffers as plain ones."""
    if seen.stop:
        return
    outcome.effective = True
    plain, packed = seen.buffers["none"], seen.buffers[case.model.packing]
    for name in sorted(plain.keys() | packed.keys()):
        if plain.get(name) != packed.get(name):
            message = (
                f"{name} is {packed.get(name)} over packed weights, and {plain.get(name)} over plain ones"
            )
            outcome.fail("wrong-shape", Locus(aspect="graph buffers"), message)


def compare_hooks(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    """Each MoE hook adds every token's update to the base layer's output, and nothing else."""
    tensors.compare_all(expected.hook_outputs(case), seen, outcome)


def compare_layers(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    """A wrapped layer gives what the layer gives with the adapter merged in."""
    # Under DP attention, an output like the base model's is more likely a token that lost its adapter.
    tensors.compare_all(expected.layer_outputs(case), seen, outcome, shows_drops=case.layout.dp == 1)
