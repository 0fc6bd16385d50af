"""Checks which modules SGLang has wrapped, and with which buffers."""

from collections import defaultdict
from collections.abc import Iterator

from ....cases import launches
from ....cases.observations import Locus, Observation, Wrapper
from ....cases.types import ArchitectureCase
from ....models.keys import is_elsewhere, layer_of, module_name
from ...errors import printable
from ...failures import WRAPPERS, Failure


def _misfit(wrapper: Wrapper, ranks: int) -> Failure | None:
    for weight, a, b in wrapper.shapes:
        # Some releases share out the B of a layer whose outputs are summed, though the layer has them all.
        for side, has, needs in (("A", a[-1], {weight[-1]}), ("B", b[-2], {weight[-2], weight[-2] / ranks})):
            if has not in needs:
                name = module_name(wrapper.name)
                message = (
                    f"rank {wrapper.rank}: the {side} buffer of {wrapper.name} has shape "
                    f"{list(a if side == 'A' else b)}, and the layer's matrix {list(weight)}"
                )
                return Failure(
                    "wrong-shape", Locus(name.rpartition(".")[2], side), message, rank=wrapper.rank
                )
    return None


def wiring_failures(case: ArchitectureCase, seen: Observation) -> Iterator[Failure]:
    """Each wrapper is in the language model, and has buffers of its own that fit it."""
    users: dict[object, list[str]] = defaultdict(list)
    for wrapper in seen.wrappers:
        sharing = users[wrapper.buffer]
        sharing.append(wrapper.name)
        if is_elsewhere(wrapper.name):
            message = f"{wrapper.name} is wrapped, and is no part of the language model"
        elif wrapper.buffer is None:
            message = f"{wrapper.name} is wrapped, and is given no buffers"
        elif len(sharing) > 1 and layer_of(wrapper.name):
            message = f"{wrapper.name} is wrapped with the buffers of {sharing[0]}"
        else:
            yield from filter(None, [_misfit(wrapper, launches.flag(case, "tp_size", 1))])
            continue
        yield Failure(
            "wrong-state", WRAPPERS, f"rank {wrapper.rank}: {printable(message)}", rank=wrapper.rank
        )
