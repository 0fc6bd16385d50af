"""Which of the watched statements a run has tested, and what would reach the others."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...models import served
from ..search.results import PropertyResult
from . import Change
from .statements import Statement

Record = dict[str, Any]
# What the words of a condition, a function or a file's path show it to need. The first that fits stands.
_NEEDS = {
    r"\b(SGLANG_\w+)": r"the variable \1",
    r"(?<![a-z])(hip|rocm|aiter|npu|ascend|xpu|musa|hpu|amx)(?![a-z])": "other hardware than an NVIDIA GPU",
    r"(marlin|trtllm|cutedsl|cute_dsl|cutlass|flashinfer|deep_?gemm|sgl_kernel)": r"a GPU, and \1",
    r"cuda(?!_?graph)|gpu|\.cuh?\b|(?<![a-z])(sm_?\d\d|gdc|pdl|hopper|blackwell|stream|pinned_mem)": "a GPU",
    r"""(?:find_spec|import_module)\(["']([\w.]+)|\b_?(?:is_(\w+)_available|has_(\w+)_installed)""": (
        r"the package \1\2\3"
    ),
    r"\b(?:server_args|get_\w+\(\))\.(\w+)": r"the flag --\1",
}


def _need_in(text: str) -> str | None:
    for pattern, need in _NEEDS.items():
        if found := re.search(pattern, text, re.IGNORECASE):
            words = found.expand(need)
            return words.replace("_", "-") if "--" in words else words
    return None


def _short(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:77]}..."


class Reach:
    def __init__(self, change: Change, results: Sequence[PropertyResult], root: Path, device: str) -> None:
        self._change, self._statements, self._device = change, change.statements, device
        self._tested = set[int]().union(*(result.tested for result in results))
        self._reached = self._tested.union(*(result.reached for result in results))
        self._entered = {self._statements[number].place for number in self._reached}
        untested = {name: why for result in results for name, why in result.untested_models.items()}
        modules = served.entry_classes(root) if untested else {}
        # By a model's file, why it was not tested.
        self._models = {
            served.file_of(modules[name]): f"{name} {why}"
            for name, why in untested.items()
            if name in modules
        }
        self.counted, self.run = len(change.counted), len(change.counted & self._tested)

    @functools.cached_property
    def _missed(self) -> list[int]:
        return [n for n in sorted(self._change.counted - self._tested) if self._matters(self._statements[n])]

    @functools.cached_property
    def _callers(self) -> dict[str, int]:
        """By a function's name, a changed statement that would have called it."""
        return {
            name: number
            for number in self._missed
            if self._statements[number].form != "def"
            for name in re.findall(r"(\w+)[(\[]", self._statements[number].text)
        }

    def _matters(self, statement: Statement) -> bool:
        return statement.is_own or bool(statement.function and statement.place in self._entered)

    @property
    def own_missed(self) -> int:
        return sum(self._statements[number].is_own for number in self._missed)

    def _stop_before(self, number: int) -> Statement | None:
        """The last statement on the way that some case ran."""
        return next((self._statements[n] for n in self._change.way_to(number) if n in self._reached), None)

    def _need_of(self, number: int, follows_calls: bool = True) -> str | None:
        statement, stop = self._statements[number], self._stop_before(number)
        caller = self._callers.get(statement.function.rpartition(".")[2]) if follows_calls else None
        need = _need_in(stop.text if stop else statement.place)
        return need or (
            self._need_of(caller, follows_calls=False) if caller is not None and not stop else None
        )

    def _reason(self, number: int) -> str:
        statement, stop = self._statements[number], self._stop_before(number)
        if model := self._models.get(statement.file):
            return model
        if number in self._reached:
            return "it ran only in cases that could not have failed"
        if stop:
            reason = f"no case got here from line {stop.line}, `{_short(stop.text)}`"
        elif statement.function:
            reason = f"no case called {statement.function}"
        else:
            reason = "no case read this file" if statement.form == "data" else "no case imported this file"
        need = self._need_of(number)
        return (
            f"{reason}; it seems to need {need}"
            if need and (need, self._device) != ("a GPU", "cuda")
            else reason
        )

    def as_record(self, is_over: bool = True) -> Record:
        if not is_over:
            return {"statements": self.counted, "run": self.run, "unreached": None}
        unreached = [where(self._statements[n]) | {"reason": self._reason(n)} for n in self._missed]
        unreached.sort(key=lambda record: (record["file"], record["line"]))
        return {"statements": self.counted, "run": self.run, "unreached": unreached}

    def never_entered(self) -> list[Record]:
        """The functions among the search's goals."""
        goals = (self._statements[number] for number in sorted(self._change.goals))
        heads = (
            one for one in goals if one.form == "def" and one.after is None and one.is_counted and one.is_own
        )
        return [where(one) for one in heads if one.place not in self._entered]


def where(statement: Statement) -> Record:
    return {"file": statement.file, "line": statement.line, "function": statement.function or None}
