"""Accounts for every tensor of an adapter, in a few lines."""

import re
from collections import defaultdict
from dataclasses import dataclass

from ..failures import OTHER_TENSORS, Outcome
from .adapter_keys import Tensor
from .views import GivenAdapter

APPLIED, NOT_CHECKED = "applied", "not checked"


@dataclass(frozen=True)
class Line:
    status: str
    tensors: int
    modules: list[str]


def _of_the_whole_load(outcome: Outcome) -> str | None:
    if any(found.is_stop for found in outcome.failures):
        return "lost in a crash"
    if outcome.failures or outcome.verdict == "pass":
        return None
    return "refused" if outcome.verdict == "refused" else NOT_CHECKED


def _status(tensor: Tensor, outcomes: list[Outcome]) -> str:
    if stopped := next(filter(None, map(_of_the_whole_load, outcomes)), None):
        return stopped
    parts = {part.name for part in tensor.parts}
    kinds = {
        found.kind
        for outcome in outcomes
        for found in outcome.failures
        if tensor.site.goes_by(found.locus.site)
        and (tensor.site.experts or not found.parts or parts & set(found.parts))
    }
    return "dropped" if "dropped-weights" in kinds else "applied wrongly" if kinds else APPLIED


def _module(key: str) -> str:
    words = [word for word in re.sub(r"\.lora_.*|\.weight$", "", key).split(".") if not word.isdigit()]
    return ".".join(word for word in words[-2:] if word not in ("layers", "model"))


class Ledger:
    def __init__(self, given: GivenAdapter) -> None:
        self._given = given
        self._statuses = {key: NOT_CHECKED for keys in given.strays.values() for key in keys}
        self._statuses |= {
            key: f"{NOT_CHECKED} ({why})" for why, keys in given.unchecked.items() for key in keys
        }
        self._statuses |= dict.fromkeys(given.base_copies, "not needed (a copy of the base model's)")

    def enter(self, view: int, at_startup: list[Outcome], late: Outcome | None) -> None:
        known: dict[object, str] = {}
        for tensor in self._given.tensors[view] if self._given.tensors else ():
            if (alike := (tensor.site.name, tensor.name)) not in known:
                first = _status(tensor, at_startup)
                second = _status(tensor, [late]) if late else first
                known[alike] = (
                    first
                    if second == first or first != APPLIED
                    else f"{first} at start-up, {second} when loaded late"
                )
            self._statuses[tensor.key] = known[alike]

    def enter_strays(self, outcome: Outcome) -> None:
        lost = {key for found in outcome.failures if found.locus == OTHER_TENSORS for key in found.parts}
        for stray, keys in self._given.strays.items():
            status = "dropped" if stray.key in lost else f"{NOT_CHECKED} (the reference has no such module)"
            self._statuses |= dict.fromkeys(keys, status)
        if outcome.verdict == "refused":
            # SGLang takes an adapter whole or not at all.
            self._statuses = dict.fromkeys(self._statuses, "refused")

    def lines(self) -> list[Line]:
        keys = defaultdict(list)
        for key, status in self._statuses.items():
            keys[status].append(key)
        return [
            Line(status, len(alike), sorted(set(map(_module, alike))))
            for status, alike in sorted(keys.items())
        ]
