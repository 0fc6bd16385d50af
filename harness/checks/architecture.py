"""The real engine, on a small twin of any architecture, gives PEFT's logprobs or turns the adapter down."""

from collections.abc import Iterator
from typing import Any, get_args

from ...cases import images, launches
from ...cases.checks import Size
from ...cases.observations import Observation
from ...cases.types import ArchitectureCase, Dtype
from ...models.family import Rules
from ..failures import Outcome
from .shared.launches import LaunchCheck, in_adapters, values_in, wiring_failures

MOST_RANKS = 16


class Architecture(LaunchCheck):
    name = "architecture"
    whole_model = True

    def rules(self, case: Any) -> Rules:
        yield from super().rules(case)
        yield launches.flag(case, "dtype") in get_args(Dtype), "the flags must name a dtype"
        yield not case.image or images.can_show(launches.parsed(case.config)), "this model takes no image"
        vocab = launches.text_config(case).get("vocab_size")
        yield type(vocab) is int and 32 <= vocab <= 1024, "the vocabulary must have 32 to 1,024 tokens"

    def sizes(self, case: ArchitectureCase, device: str) -> Iterator[Size]:
        yield from super().sizes(case, device)
        yield Size("ranks of an engine", launches.ranks(case), MOST_RANKS)
        yield Size("adapters", len(case.adapters), 32)
        yield Size("base weights", values_in(case.checkpoint), 1 << 26)
        yield Size("adapter values", values_in(in_adapters(case)), 1 << 27)

    def judge(self, case: ArchitectureCase, seen: Observation, outcome: Outcome) -> None:
        outcome.failures += wiring_failures(case, seen)
        if seen.calls:
            # Imported here because it brings in torch, transformers and PEFT.
            from .shared.tables import judge_answers

            judge_answers(case, seen, outcome)


CHECK = Architecture()
