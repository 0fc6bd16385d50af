"""Logprobs of a whole vocabulary, for any architecture, and how far rounding may move them.

No formula bounds an unknown model. So the model also runs with noise of the dtype's size on every module's output.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..cases import images, launches
from ..cases.noise import Floats
from ..cases.types import ArchitectureCase
from ..models.derived import configs
from .adapted import Adapted

_NOISY_RUNS = 6
# Each module rounds several times inside. With this, engines stay below half of the bound.
_ROUNDINGS = 2
# In float32 too, SGLang's kernels for wrapped experts compute in float16, and others approximate their functions.
_UNIT = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-11}
_LOG_SOFTMAX = 1e-5


def distance(one: Floats, other: Floats) -> Floats:
    """The root mean square over the vocabulary, at each place. NaN is infinitely far."""
    apart: Floats = np.sqrt(np.square(one - other).mean(axis=-1))
    return np.nan_to_num(apart, nan=np.inf)


class Scores:
    """The scores of one asker's sequences, which are equally long. Tables are by sequence, place and token."""

    def __init__(self, case: ArchitectureCase, asker: int | None, sequences: list[list[int]]) -> None:
        torch.set_num_threads(1)
        self._adapted, self._ids = Adapted(case, asker), torch.tensor(sequences)
        config = launches.parsed(case.config)
        self._image = images.inputs(config, case.seed) if case.image else {}
        self._image_token = images.token(config)
        self.modules = list(self._adapted.updates)
        self.expected = self._table(1)[0]
        with self._noisy(_ROUNDINGS * _UNIT[launches.flag(case, "dtype")]):
            self.bounds: Floats = distance(self._table(_NOISY_RUNS), self.expected).max(axis=0) + _LOG_SOFTMAX

    def _inputs(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        offered = {name: torch.cat([torch.tensor(values)] * len(ids)) for name, values in self._image.items()}
        if offered:
            offered["mm_token_type_ids"] = ids.eq(self._image_token or -1).long()
        taken = inspect.signature(self._adapted.plain.forward).parameters
        shown = {name: values for name, values in offered.items() if name in taken}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **shown}

    def _table(self, runs: int) -> Floats:
        ids = self._ids[:, :-1].repeat(runs, 1)
        with configs.asking_transformers("run the twin"), torch.no_grad():
            logits = self._adapted.model(**self._inputs(ids), use_cache=False).logits
        scored = logits[:, -(launches.SCORED + launches.NEW_TOKENS) :].double().log_softmax(-1)
        table: Floats = scored.unflatten(0, (runs, -1)).numpy()
        return table

    @contextlib.contextmanager
    def _noisy(self, size: float) -> Iterator[None]:
        source = torch.Generator().manual_seed(0)

        def disturb(_module: Any, _inputs: Any, output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or not output.is_floating_point() or not output.dim():
                return None
            typical = output.square().mean(-1, keepdim=True).sqrt()
            return output + (output.abs() + typical) / 2 * size * torch.randn(output.shape, generator=source)

        leaves = (module for module in self._adapted.model.modules() if not any(module.children()))
        with contextlib.ExitStack() as hooks:
            for module in leaves:
                hooks.enter_context(module.register_forward_hook(disturb))
            yield

    def without(self, modules: Iterable[str]) -> Floats:
        """The table if the adapter lacked these modules."""
        updates = [update for module in modules for update in self._adapted.updates[module]]
        for weight, delta in updates:
            weight -= delta
        try:
            table: Floats = self._table(1)[0]
            return table
        finally:
            for weight, delta in updates:
                weight += delta

    def differs(self, table: Floats, margin: float = 1) -> bool:
        """Whether most sequences differ. In one alone, rounding may have tipped a router."""
        beyond = distance(table, self.expected) > margin * self.bounds
        return bool(2 * beyond.any(axis=1).sum() > len(beyond))
