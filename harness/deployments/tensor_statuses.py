"""Accounts for every tensor of an adapter, in a few lines."""

from collections import defaultdict
from dataclasses import dataclass

from ...cases import launches
from ...cases.types import SavedAdapter
from ...models.keys import as_lora, for_any_expert, module_name
from ..failures import LOGPROBS, OTHER_TENSORS, Outcome
from .given_files import GivenAdapter

APPLIED, WRONG, NOT_CHECKED = "applied", "applied wrongly", "not checked"
UNSEEN = f"{NOT_CHECKED} (their effect is too small to tell from rounding)"


@dataclass(frozen=True)
class Line:
    status: str
    tensors: int
    modules: list[str]


def _of_the_whole_load(outcome: Outcome, index: int) -> str | None:
    if any(found.is_stop or found.kind == "wrong-shape" for found in outcome.failures):
        return "lost in a crash"
    if outcome.refusal and outcome.refusal.adapter in (None, index):
        return "refused"
    return NOT_CHECKED if outcome.verdict in ("absent", "error") else None


def statuses(adapter: SavedAdapter, index: int, outcome: Outcome) -> dict[str, str]:
    """What a trial has shown of each of an adapter's modules, by the module's short name."""
    if whole := _of_the_whole_load(outcome, index):
        return {module_name(tensor.key): whole for tensor in adapter.tensors}
    own = [found for found in outcome.failures if found.adapter == index]
    lost = {
        module_name(part) if found.locus == OTHER_TENSORS else part for found in own for part in found.parts
    }
    is_wrong = any(found.locus == LOGPROBS and not found.parts for found in own)
    strays = {module_name(stray.key) for stray in launches.strays(adapter)}
    seen = {
        module_name(tensor.key)
        for tensor in adapter.tensors
        if (lora := as_lora(tensor.key)) and (index, for_any_expert(lora.module)) not in outcome.unseen
    }

    def status(name: str) -> str:
        if name in lost:
            return "dropped"
        if name in strays:
            return f"{NOT_CHECKED} (the reference has no such module)"
        return WRONG if is_wrong else APPLIED if name in seen else UNSEEN

    return {name: status(name) for name in {module_name(tensor.key) for tensor in adapter.tensors}}


class TensorStatuses:
    def __init__(self, given: GivenAdapter) -> None:
        self._carried = carried = given.carried
        self._statuses = {key: NOT_CHECKED for view in carried.views for key in view.keys}
        self._statuses |= dict.fromkeys(carried.beyond_the_twin, f"{NOT_CHECKED} (too many kinds of layer)")
        self._statuses |= dict.fromkeys(carried.base_copies, "not needed (a copy of the base model's)")
        self._empty = {
            key: f"{NOT_CHECKED} (they are empty)" if carried.is_for_the_model(key) else "not needed (empty)"
            for key in carried.empty
        }

    def enter(self, view: int, by_module: dict[str, str]) -> None:
        for key in self._carried.views[view].keys:
            self._statuses[key] = self._empty.get(key) or by_module.get(module_name(key), NOT_CHECKED)

    def enter_for_all(self, status: str) -> None:
        """SGLang takes an adapter whole or not at all."""
        self._statuses = dict.fromkeys(self._statuses, status)

    def lines(self) -> list[Line]:
        keys = defaultdict(list)
        for key, status in self._statuses.items():
            keys[status].append(key)
        return [
            Line(status, len(alike), sorted(set(map(module_name, alike))))
            for status, alike in sorted(keys.items())
        ]
