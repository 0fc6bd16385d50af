"""Other values of flags that might get a launch to pass."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ...cases import launch_facts
from ...cases.facts import holds
from ...cases.launches import flag, with_flags
from ...cases.types import ArchitectureCase
from ..failures import Outcome
from ..known import Entry
from ..known.on_target import KnownOnTarget
from .command import NamedAdapter
from .examination import Examination
from .substitutes import Substitute

Changes = dict[str, Any]
_ALL_TARGETS = {"lora_target_modules": ["all"]}
_TRITON = {"lora_backend": "triton"}
# By an entry's control, the flags that take its cause away.
_BY_CONTROL: dict[str, Changes] = {
    "!declared-shared-outer": {"experts_shared_outer_loras": True},
    "automatic-moe-runner": {"moe_runner_backend": "triton"},
    "backend=csgmv": _TRITON,
    "backend=torch_native": _TRITON,
    "below-max-rank": _TRITON,
    "copies-end-apart": {"enable_lora_overlap_loading": None},
    "drains-by-two-clocks": {"lora_drain_wait_threshold": None},
    "fused-shared-expert": {"disable_shared_experts_fusion": True, "enforce_shared_experts_fusion": None},
    "graph": _TRITON,
    "half-of-the-experts-named": _ALL_TARGETS,
    "tokenizer-workers": {"tokenizer_worker_num": None},
    "ungated-up-proj-listed": _ALL_TARGETS,
    "virtual-experts": {"lora_use_virtual_experts": None},
    "whole-dense-mlps": {"moe_dense_tp_size": None},
}


def _for_entry(entry: Entry, case: ArchitectureCase) -> Changes:
    if entry.control == "odd-max-rank":
        return {"max_lora_rank": 1 << (launch_facts.max_rank(case) - 1).bit_length()}
    return _BY_CONTROL.get(entry.control or "", {})


def _pinned(case: ArchitectureCase) -> ArchitectureCase:
    return replace(case, adapters=tuple(replace(adapter, pinned=True) for adapter in case.adapters))


def needs_pinning(examination: Examination, target: KnownOnTarget) -> bool:
    """Whether SGLang has declined an adapter under DP attention for not being pinned."""
    return any(
        outcome.refusal and holds("dp", trial.case) and _helps(outcome, target.outcome(_pinned(trial.case)))
        for trial, outcome in examination.setbacks
    )


def _named_at_start_up(examination: Examination, pinned: bool) -> list[str]:
    """The values of --lora-paths. Each adapter keeps its name and its path, if the command gave them."""
    planner = examination.planner
    folders = [given.folder.path for given in planner.files.adapters if given.folder]
    named = planner.command.adapters or [
        NamedAdapter(f"adapter{number}", str(folder), pinned) for number, folder in enumerate(folders, 1)
    ]
    return [one._replace(pinned=pinned).as_value for one in named]


def _guesses(case: ArchitectureCase, examination: Examination) -> Iterator[tuple[Changes, ArchitectureCase]]:
    """Yields changes of flags, each with the case as it would then be."""
    planner, rank = examination.planner, launch_facts.max_rank(with_flags(case, max_lora_rank=None))
    pins, are_pinned = holds("dp", case), all(adapter.pinned for adapter in case.adapters)
    if (planner.is_late or (pins and not are_pinned)) and (paths := _named_at_start_up(examination, pins)):
        adapters = tuple(replace(adapter, loaded="at-start-up", pinned=pins) for adapter in case.adapters)
        yield {"lora_paths": paths}, replace(case, adapters=adapters)
    guesses = [{"max_lora_rank": rank}] if rank > flag(case, "max_lora_rank", rank) else []
    # Pinned adapters must leave a slot free.
    slots = sum(adapter.pinned for adapter in planner.start_up().case.adapters) + 1
    guesses += [{"max_device_loras": slots}] if slots > flag(case, "max_device_loras", slots) else []
    guesses += [
        _ALL_TARGETS | {"max_lora_rank": flag(case, "max_lora_rank", rank) if planner.is_late else None}
    ]
    guesses += [_TRITON, _BY_CONTROL["virtual-experts"]]
    if holds("experts", case):
        guesses += [_BY_CONTROL["automatic-moe-runner"], _BY_CONTROL["fused-shared-expert"]]
    for guess in guesses:
        changes = {
            name: value for name, value in guess.items() if value is not None or name != "max_lora_rank"
        }
        if (changed := with_flags(case, **changes)) != case:
            yield changes, changed


def _helps(before: Outcome, after: Outcome) -> bool:
    """Whether the setback has gone, or at least given way to another."""
    kept = {found.key + (found.message,) * (found.kind == "refusal") for found in before.faults}
    now = {found.key + (found.message,) * (found.kind == "refusal") for found in after.faults}
    return after.verdict not in ("absent", "error") and bool(kept - now)


def to_try(examination: Examination, substitutes: list[Substitute], target: KnownOnTarget) -> Changes:
    """Empty if some fault has no way out through flags."""
    case = examination.planner.start_up().case
    named = [target.known.entry(fault.finding.known) for fault in examination.faults.values()]
    by_entries = [_for_entry(entry, case) for entry in filter(None, named)]
    by_entries += [one.way_out or (_for_entry(one.entry, case) if one.entry else {}) for one in substitutes]
    if by_entries:
        return {name: value for one in by_entries for name, value in one.items()} if all(by_entries) else {}
    for trial, outcome in examination.setbacks:
        for changes, changed in _guesses(trial.case, examination) if outcome.faults else ():
            if _helps(outcome, target.outcome(changed)):
                return changes
    return {}
