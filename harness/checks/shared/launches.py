"""What the checks of architecture cases share."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ....cases import launch_facts, launches, wording
from ....cases.checks import Size
from ....cases.observations import Locus, Observation, Wrapper
from ....cases.types import ArchitectureCase, SavedTensor
from ....models.family import Rules
from ....models.keys import is_elsewhere, layer_of, module_name
from ...errors import printable
from ...failures import WRAPPERS, Failure
from ..base import Check


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def values_in(tensors: tuple[SavedTensor, ...]) -> int:
    return sum(math.prod(tensor.shape) * max(tensor.copies, 1) for tensor in tensors)


def in_adapters(case: ArchitectureCase) -> tuple[SavedTensor, ...]:
    holders = (holder for adapter in case.adapters for holder in (adapter, adapter.other_file) if holder)
    return tuple(tensor for holder in holders for tensor in holder.tensors)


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


class LaunchCheck(Check[ArchitectureCase]):
    live = True
    may_lack_a_base_model = True
    starts_engine = True

    def rules(self, case: Any) -> Rules:
        yield (
            isinstance(case, ArchitectureCase),
            f"the {self.name} check takes a case of the type architecture",
        )
        yield _is_object(case.config), "the config must be the text of a JSON object"
        listed = launches.parsed(case.config).get("architectures")
        yield isinstance(listed, list) and listed, "the config must name its architecture"
        yield all(_is_object(adapter.config) for adapter in case.adapters), "an adapter's config must be JSON"
        yield all(_is_object(f'{{"": {value}}}') for _, value in case.flags), "a flag's value must be JSON"
        yield (
            all(launches.is_switch(name, value) for name, value in case.variables),
            "a variable must be a switch of SGLang's, which names no file, address or code",
        )
        yield all(name != "config.json" for name, _ in case.model_files), "config.json is the case's config"
        yield case.gpu in launches.CARDS, f"the card must be one of {', '.join(launches.CARDS)}"
        sizes = [launches.flag(case, name, 1) for name in launches.LAYOUT]
        yield (
            all(type(size) is int and size > 0 for size in sizes),
            "a number of ranks is a whole number from 1",
        )

    def sizes(self, case: ArchitectureCase, device: str) -> Iterator[Size]:
        tensors = [*case.checkpoint, *in_adapters(case)]
        yield Size("tensors", sum(max(tensor.copies, 1) for tensor in tensors), 1 << 17)

    def facts(self, case: ArchitectureCase, adapter: int | None) -> set[str]:
        return launch_facts.of(case, adapter)

    def possible_facts(self) -> set[str]:
        return launch_facts.possible()

    def describe(self, case: ArchitectureCase) -> Iterator[str]:
        return wording.describe_launch(case)

    def without_lora(self, case: ArchitectureCase) -> ArchitectureCase | None:
        plain = launches.without_lora(case)
        return None if plain == case else plain
