"""The kinds of check that have no model: each calls one function of SGLang's, or reads its source."""

from collections.abc import Iterator
from typing import get_args

from ...models.family import Rules
from .. import wording
from ..types import Aligner, AlignmentCase, ImportsCase, MappingCase
from . import CheckKind, Size


class _Mapping(CheckKind[MappingCase]):
    name = MappingCase.check

    def rules(self, case: MappingCase) -> Rules:
        yield case.slot_ranks and case.steps, "a mapping case needs a slot and a step"
        for step in case.steps:
            yield (
                all(segment.slot < len(case.slot_ranks) for segment in step.segments),
                "a segment's slot is not there",
            )
            yield not case.buffer or step.tokens <= case.buffer, "a step does not fit the buffer"

    def sizes(self, case: MappingCase, device: str) -> Iterator[Size]:
        yield Size("slots", len(case.slot_ranks), 1 << 12)
        yield Size("steps", len(case.steps), 1 << 8)
        yield Size("segments", sum(len(step.segments) for step in case.steps), 1 << 12)
        padded = 0
        for step in case.steps:
            # The kernel gives every segment the room of the longest.
            longest = max((segment.tokens for segment in step.segments), default=0)
            padded += max(len(step.segments) * longest + step.foreign, case.buffer)
        yield Size("positions, with each step's segments padded to its longest", padded, 1 << 21)

    def facts(self, case: MappingCase, adapter: int | None) -> set[str]:
        flags = {"foreign-tokens": any(step.foreign for step in case.steps), "reused-buffer": case.buffer}
        return {f"path={case.path}", *(name for name, holds in flags.items() if holds)}

    def possible_facts(self) -> set[str]:
        return {"path=fallback", "path=kernel", "foreign-tokens", "reused-buffer"}

    def describe(self, case: MappingCase) -> Iterator[str]:
        yield f"token mapping: {wording.settings(case, ('path', 'slot_ranks'), ('steps',))}"
        for index, step in enumerate(case.steps):
            segments = wording.listed(
                [f"{segment.tokens} in slot {segment.slot}" for segment in step.segments]
            )
            yield f"step {index}: local tokens: {segments or 'none'}; foreign tokens: {step.foreign}"


class _Alignment(CheckKind[AlignmentCase]):
    name = AlignmentCase.check

    def rules(self, case: AlignmentCase) -> Rules:
        yield case.top_k <= case.experts <= 1 << 14, "top_k must be 1 to experts, and experts at most 16,384"
        yield case.block in (16, 32, 64, 128), "the block size is 16, 32, 64 or 128"
        yield 0 < case.tokens <= 1 << 14, "there must be 1 to 16,384 tokens"
        yield all(segment.slot < case.slots for segment in case.segments), "a segment's slot is not there"

    def sizes(self, case: AlignmentCase, device: str) -> Iterator[Size]:
        routes = case.tokens * case.top_k
        yield Size("slots", case.slots, 1 << 10)
        yield Size("segments", len(case.segments), 1 << 14)
        yield Size("tokens times experts", case.tokens * case.experts, 1 << 24)
        yield Size("routes", routes, 1 << 18)
        yield Size("places in all slots' blocks", case.slots * (routes + case.experts * case.block), 1 << 23)

    def facts(self, case: AlignmentCase, adapter: int | None) -> set[str]:
        flags = {"remote-routes": case.remote_routes, "routes-past-end": case.routes_past_end}
        return {f"path={case.path}", *(name for name, holds in flags.items() if holds)}

    def possible_facts(self) -> set[str]:
        return {"remote-routes", "routes-past-end", *(f"path={path}" for path in get_args(Aligner))}

    def describe(self, case: AlignmentCase) -> Iterator[str]:
        yield f"route alignment: {wording.settings(case, ('path', 'experts', 'top_k', 'block', 'segments'))}"


class _Imports(CheckKind[ImportsCase]):
    name = ImportsCase.check

    def rules(self, case: ImportsCase) -> Rules:
        return iter(())

    def sizes(self, case: ImportsCase, device: str) -> Iterator[Size]:
        return iter(())

    def facts(self, case: ImportsCase, adapter: int | None) -> set[str]:
        return set()

    def possible_facts(self) -> set[str]:
        return set()

    def describe(self, case: ImportsCase) -> Iterator[str]:
        yield "the imports of LoRA's code, resolved against the tree"


KINDS = (_Mapping(), _Alignment(), _Imports())
