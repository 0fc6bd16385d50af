"""The trainer's logprobs for the sequences that an engine has served."""

import functools

import numpy as np
import torch

from ..cases import events
from ..cases.activations import BASE
from ..cases.facts import facts
from ..cases.noise import SIGNIFICAND_BITS, Floats
from ..cases.types import EngineCase, Request
from .trainer import ScoredPrompt, Trainer

# An error this many roundings large is far inside any logprob's bound, which takes a backward pass to find.
_FEW_ROUNDINGS = {"float32": 512, "float16": 4, "bfloat16": 4}


class Sequences:
    """The trainer's logprobs for any sequence, under one version of the base weights."""

    def __init__(self, case: EngineCase, updates: int) -> None:
        self._trainer = Trainer(events.with_weights(case, updates))
        # SGLang's kernel for wrapped experts computes in float16.
        dtype = (
            "float16"
            if "wrapped-experts" in facts(case) and case.server.dtype == "float32"
            else case.server.dtype
        )
        self.negligible = _FEW_ROUNDINGS[dtype] * 2.0 ** -SIGNIFICAND_BITS[dtype]
        self.logprobs, self.bounds = functools.cache(self._logprobs), functools.cache(self._bounds)

    def _logprobs(self, adapter: int, ids: tuple[int, ...]) -> Floats:
        """The logprob of each token but the first."""
        with torch.no_grad():
            return self._trainer.score(adapter, np.array(ids[:-1]), np.array(ids[1:])).numpy()

    def _bounds(self, adapter: int, ids: tuple[int, ...]) -> Floats:
        request = Request(None if adapter == BASE else adapter, len(ids) - 1)
        return ScoredPrompt(self._trainer, request, np.array(ids[:-1]), np.array(ids[1:]), slice(None)).bounds
