"""What the known findings say of a running server. It cannot be started otherwise, so no control can be run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from ...cases import launch_facts, launches
from ...cases.types import ArchitectureCase, SavedAdapter, SavedTensor
from ...models.family import Config
from ...models.keys import with_copies
from ...models.projections import Projection
from ..known import SPOILS_VALUES, Entry, KnownFindings

# These decide whether a server starts at all, and this one has.
_OF_THE_START_UP = {"automatic-moe-runner", "quantized"}
# The kernels compute offsets in 32 bits.
_FAR = 1 << 31


def on_paper(config: Config, shapes: dict[str, tuple[int, ...]], **further: Any) -> SavedAdapter:
    tensors = with_copies(SavedTensor(key, shape) for key, shape in shapes.items())
    return SavedAdapter(json.dumps(config), tuple(tensors), loaded="late", **further)


def _all_hold(conditions: Iterable[str], facts: set[str]) -> bool:
    return all((one.removeprefix("!") in facts) != one.startswith("!") for one in conditions)


def _does_harm(entry: Entry) -> bool:
    """A load that is merely refused does none."""
    is_refused = all(symptom.kinds == ("refusal",) for symptom in entry.symptoms)
    return entry.effect == "kills-server" or (entry.effect == "fails-request" and not is_refused)


@dataclass(frozen=True)
class OnRecord:
    known: KnownFindings
    version: Version | None
    config: Config
    # The server's, under the pinned release's names. It is read anew each time, as more is found out.
    flags: dict[str, Any]

    def _launch(self, adapter: SavedAdapter, **flags: Any) -> ArchitectureCase:
        case = ArchitectureCase("architecture", json.dumps(self.config), adapters=(adapter,))
        return launches.with_flags(case, **self.flags | flags)

    def _far_offsets(self, projections: Iterable[Projection]) -> dict[str, bool]:
        """At most: only the experts' shares of a buffer are known to be smaller."""
        flags, experts = self.flags, max(self.flags["ep_size"], 1)
        rows = (max(2 * one.inputs, one.outputs) * max(one.experts // experts, 1) for one in projections)
        slot = max(rows, default=0) * (flags["max_lora_rank"] or 0)
        return {"far-expert": slot > _FAR, "far-slot": slot * (flags["max_device_loras"] - 1) > _FAR}

    def _facts(self, adapter: SavedAdapter, projections: Iterable[Projection], is_a_batch: bool) -> set[str]:
        flags = self.flags
        of_the_server = self._far_offsets(projections) | {
            "graph": not flags["disable_cuda_graph"],
            "verify": flags["speculative_algorithm"],
            "pp": flags["pp_size"] > 1,
            "tokenizer-workers": flags["tokenizer_worker_num"] > 1,
            "overlap-loading": flags["enable_lora_overlap_loading"],
            "long-run-of-one-adapter": is_a_batch,
        }
        holding = {fact for fact, holds in of_the_server.items() if holds}
        return launch_facts.of(self._launch(adapter), 0) - _OF_THE_START_UP | holding

    def _causes(self, adapter: SavedAdapter, facts: set[str]) -> list[Entry]:
        # A module that is merely wrapped has done no harm so far.
        own_modules = self._launch(adapter, lora_target_modules=None)
        return [
            entry
            for entry in self.known.entries
            if entry.applies_to(self.version) and _all_hold(entry.when, facts)
            if not entry.modules or entry.miswired(own_modules)
        ]

    def warning(
        self, adapter: SavedAdapter, projections: Iterable[Projection], is_a_batch: bool = False
    ) -> str | None:
        """Why the adapter must not be sent."""
        facts = self._facts(adapter, projections, is_a_batch)
        harmful = [e for e in self._causes(adapter, facts) if _does_harm(e)]
        harmful += [
            entry
            for entry in self.known.entries
            if entry.applies_to(self.version) and any(_all_hold(one, facts) for one in entry.harms_a_server)
        ]
        if not harmful:
            return None
        workaround = f". Workaround: {harmful[0].workaround}" if harmful[0].workaround else ""
        return f"on record as {harmful[0].id}: {harmful[0].summary}{workaround}"

    def fitting(self, adapter: SavedAdapter, projections: Iterable[Projection]) -> list[str]:
        """The known findings that could spoil this adapter's logprobs."""
        facts = self._facts(adapter, projections, is_a_batch=True)
        return [
            entry.id
            for entry in self._causes(adapter, facts)
            if entry.has_appeared_by(self.version)
            if any(SPOILS_VALUES & set(s.kinds) and _all_hold(s.when, facts) for s in entry.symptoms)
        ]
