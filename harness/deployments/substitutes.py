"""What no twin can reach, such as a graph or a huge pool, is tried with a small case that has the same trait."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...cases import far_slots
from ...cases.far_slots import FAR
from ...cases.launch_facts import max_rank
from ...cases.launches import flag
from ...cases.observations import Wrapper
from ...cases.types import Case, Server, ServingCase
from ...cases.validity import problem
from ...models.registry import sites
from ..failures import Failure
from ..known import Entry
from ..known.on_target import KnownOnTarget
from ..targets import PINNED
from . import coverage
from .examination import Examination


@dataclass(frozen=True)
class Substitute:
    """One that did not pass."""

    # What the launch has.
    trait: str
    case: Case | None = None
    entry: Entry | None = None
    # None if the case cannot run here.
    failure: Failure | None = None
    # The case needs a GPU, and has failed there on this release.
    fails_on_record: bool = False
    # Other values of flags that take the trait away.
    way_out: dict[str, Any] = field(default_factory=dict)

    @property
    def fails(self) -> bool:
        return bool(self.failure) or self.fails_on_record


def _pinned(entry: Entry, target: KnownOnTarget, trait: str, **way_out: Any) -> Iterator[Substitute]:
    for case in target.known.pinned[entry.id]:
        if target.status_of(entry, case) == "present":
            found = next(found for found in target.outcome(case).faults if entry.resembles(case, found))
            yield Substitute(trait, case, entry, found, way_out=way_out)
            return
    version = target.evaluator.target.version
    if way_out and target.state(entry) == "untested":
        is_on_record = bool(version and entry.has_appeared_by(version) and version <= PINNED)
        yield Substitute(trait, target.known.pinned[entry.id][0], entry, None, is_on_record, way_out)


def _buffers(examination: Examination) -> Iterator[tuple[Wrapper, int, str, tuple[int, ...]]]:
    """Yields each buffer's wrapper, the number of its matrix there, its side and its shape."""
    for wrapper in examination.wrappers:
        for number, (_, *shapes) in enumerate(wrapper.shapes):
            yield from ((wrapper, number, side, shape) for side, shape in zip("AB", shapes, strict=True))


def _far_slot_case(wrapper: Wrapper, number: int, side: str, resolved: dict[str, Any]) -> ServingCase:
    """A case on the command's backend, with the same side of the same kind of layer past element 2**31."""
    moe, name = len(wrapper.shapes) > 1, wrapper.name.rpartition(".")[2]
    virtual = moe and bool(resolved.get("lora_use_virtual_experts"))
    candidates = []
    for widths in far_slots.WIDTHS:
        model = far_slots.model_with(*widths, moe, virtual)
        by_name = {site.name: site for site in sites(model)}
        own = by_name.get(name, by_name["o_proj"])
        candidates.append((model, [site for site in sites(model) if site.experts][number] if moe else own))
    model, site = max(candidates, key=lambda one: far_slots.widths_of(one[1])[side])
    return far_slots.case_on(model, site, Server(backend=resolved["lora_backend"], virtual_experts=virtual))


def _far_slots(examination: Examination, target: KnownOnTarget) -> Iterator[Substitute]:
    far = {
        _far_slot_case(wrapper, number, side, examination.resolved): (wrapper.name, side, shape)
        for wrapper, number, side, shape in _buffers(examination)
        if (shape[0] - 1) * math.prod(shape[1:]) >= FAR
    }
    largest = max((math.prod(shape[1:]) for *_, shape in _buffers(examination)), default=1)
    way_out = {"max_device_loras": max(FAR // largest, 1)}
    for case, (name, side, shape) in far.items():
        trait = f"the last of the {shape[0]} slots in the {side} buffer of {name} starts past element 2**31"
        outcome = None if problem(case) else target.outcome(case)
        if outcome and outcome.failures:
            entry = target.known.entry(next(iter(target.ids(case, outcome.failures[0])), None))
            yield Substitute(trait, case, entry, outcome.failures[0], way_out=way_out)
            return
        if not outcome or outcome.verdict != "pass":
            yield Substitute(trait, way_out=way_out)


def _far_experts(examination: Examination, target: KnownOnTarget) -> Iterator[Substitute]:
    resolved = examination.resolved
    of_experts = [shape for *_, shape in _buffers(examination) if len(shape) == 4]
    if not any((shape[1] - 1) * math.prod(shape[2:]) >= FAR for shape in of_experts):
        return
    trait = "the last expert's weights start past element 2**31 of their slot"
    entries = coverage.needing({"far-expert"}, examination, target.entries)
    # Only the classic kernel has been tried so.
    if resolved.get("lora_use_virtual_experts") or resolved["lora_backend"] == "triton_v2" or not entries:
        yield Substitute(trait)
        return
    assert examination.started
    rank = max_rank(examination.started.case) * FAR // max(math.prod(shape[1:]) for shape in of_experts)
    for entry in entries:
        yield from _pinned(entry, target, trait, max_lora_rank=1 << (max(rank, 1).bit_length() - 1))


def _far_tokens(examination: Examination, target: KnownOnTarget) -> Iterator[Substitute]:
    resolved = examination.resolved
    # The second projection has a row for each of a token's experts.
    widths = [
        shape[-1] * (wrapper.top_k if number else 1)
        for wrapper, number, side, shape in _buffers(examination)
        if wrapper.top_k and side == "A"
    ]
    if not (widths and examination.started):
        return
    chunk = resolved.get("chunked_prefill_size") or 0
    on_a_rank = chunk if chunk > 0 else max(resolved["max_prefill_tokens"], resolved["context_length"])
    tokens = on_a_rank * flag(examination.started.case, "attn_dp_size", 1)
    if tokens * max(widths) > FAR:
        trait = (
            f"a batch may have {tokens:,} tokens, whose last rows for the experts start past element 2**31"
        )
        for entry in coverage.needing({"far-token"}, examination, target.entries):
            yield from _pinned(
                entry, target, trait, chunked_prefill_size=1 << ((FAR // max(widths)).bit_length() - 1)
            )


def for_the_command(examination: Examination, target: KnownOnTarget) -> Iterator[Substitute]:
    for entry in coverage.on_record_for_the_command(examination, target.entries):
        yield from _pinned(entry, target, "the launch meets this finding's condition")
    for search in (_far_slots, _far_experts, _far_tokens):
        yield from search(examination, target)
