"""The kinds of check that take any model's files and flags."""

import json
import math
from collections.abc import Iterator
from typing import Any, get_args

from ...models.family import Rules
from .. import images, launch_facts, launches, wording
from ..types import ArchitectureCase, Dtype, SavedTensor
from . import CheckKind, Size

MOST_SERVING_RANKS = 16


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def _values_in(tensors: tuple[SavedTensor, ...]) -> int:
    return sum(math.prod(tensor.shape) * max(tensor.copies, 1) for tensor in tensors)


def _in_adapters(case: ArchitectureCase) -> tuple[SavedTensor, ...]:
    holders = (holder for adapter in case.adapters for holder in (adapter, adapter.other_file) if holder)
    return tuple(tensor for holder in holders for tensor in holder.tensors)


class _AnyModelKind(CheckKind[ArchitectureCase]):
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
        tensors = [*case.checkpoint, *_in_adapters(case)]
        yield Size("tensors", sum(max(tensor.copies, 1) for tensor in tensors), 1 << 17)

    def facts(self, case: ArchitectureCase, adapter: int | None) -> set[str]:
        return launch_facts.of(case, adapter)

    def possible_facts(self) -> set[str]:
        return launch_facts.possible()

    def describe(self, case: ArchitectureCase) -> Iterator[str]:
        return wording.describe_launch(case)


class _Architecture(_AnyModelKind):
    name = "architecture"

    def rules(self, case: Any) -> Rules:
        yield from super().rules(case)
        yield launches.flag(case, "dtype") in get_args(Dtype), "the flags must name a dtype"
        yield not case.image or images.can_show(launches.parsed(case.config)), "this model takes no image"
        vocab = launches.text_config(case).get("vocab_size")
        yield type(vocab) is int and 32 <= vocab <= 1024, "the vocabulary must have 32 to 1,024 tokens"

    def sizes(self, case: ArchitectureCase, device: str) -> Iterator[Size]:
        yield from super().sizes(case, device)
        yield Size("ranks of an engine", launches.ranks(case), MOST_SERVING_RANKS)
        yield Size("adapters", len(case.adapters), 32)
        yield Size("base weights", _values_in(case.checkpoint), 1 << 26)
        yield Size("adapter values", _values_in(_in_adapters(case)), 1 << 27)

    def facts(self, case: ArchitectureCase, adapter: int | None) -> set[str]:
        # Only a prompt's last tokens are scored. The twin has plain weights, and the triton runner.
        return super().facts(case, adapter) - {"automatic-moe-runner", "quantized"} | {"pruned-logits"}


class _StartUp(_AnyModelKind):
    name = "start-up"
    allocates_only = True

    def rules(self, case: Any) -> Rules:
        yield from super().rules(case)
        yield not case.updated, "a start-up has no weights to update"

    def sizes(self, case: ArchitectureCase, device: str) -> Iterator[Size]:
        yield from super().sizes(case, device)
        yield Size("ranks of an engine", launches.ranks(case), 64)
        yield Size("adapters", len(case.adapters), 256)


KINDS = (_Architecture(), _StartUp())
