"""Lets n-gram speculation run on a CPU. The drafts are ours, and SGLang's own Triton kernels verify them."""

import copy
import itertools
import os
from typing import Any

import numpy as np
import torch

from ..bridge.features import Absent, around, find, find_module, need
from .usage import note

_KERNELS = "sglang.kernels.ops.speculative"


class _Corpus:
    """Drafts one chain, by what followed each token the last time. SGLang's corpus is C++, built on first use."""

    def __init__(self, *_: Any, draft_token_num: int, **__: Any) -> None:
        note("drafts")
        self._length = draft_token_num
        self._follower: dict[int, int] = {}

    def batch_put(self, sequences: list[list[int]]) -> None:
        for tokens in sequences:
            self._follower |= dict(itertools.pairwise(tokens))

    def batch_get(self, _ids: Any, sequences: list[list[int]], _lengths: Any) -> tuple[Any, Any]:
        drafts = []
        for *_, token in sequences:
            for _ in range(self._length):
                drafts.append(token)
                token = self._follower.get(token, token)
        return np.array(drafts), np.tile(np.tri(self._length, dtype=np.int64).ravel(), len(sequences))

    def reset(self) -> None:
        self._follower.clear()

    def synchronize(self) -> None:
        """Nothing runs in the background."""

    def erase_match_state(self, _ids: Any) -> None:
        """Nothing is kept for a request."""


def _attend_to_chains() -> None:
    """This backend knows no verify batch. With one chain for each request, that is a short prefill."""
    backend = need("TorchNativeAttnBackend", "sglang.srt.layers.attention.torch_native_backend")

    @around(backend, "forward_extend")
    def extend(
        stock: Any, self: Any, q: Any, k: Any, v: Any, layer: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if batch.forward_mode.is_target_verify():
            batch, before = copy.copy(batch), batch.seq_lens
            batch.extend_prefix_lens = before
            batch.extend_seq_lens = torch.full_like(before, batch.spec_info.draft_token_num)
            batch.seq_lens = before + batch.extend_seq_lens
        return stock(self, q, k, v, layer, batch, *args, **kwargs)


def install() -> None:
    """Call in an engine's first process."""
    symbol = "reconstruct_indices_from_tree_mask_triton"
    if not (in_triton := find(symbol, f"{_KERNELS}.reconstruct_tree")):
        raise Absent("this release verifies drafts with CUDA kernels only", symbol)
    for name in ("cache_locs", "reconstruct_tree", "spec_tree", "eagle"):
        if module := find_module(f"{_KERNELS}.{name}"):
            # That device takes the Triton kernels, which the interpreter can run.
            module._is_xpu = True
    # The kernel for this reads through a table of pointers, which the bounds check cannot follow.
    os.environ["SGLANG_NATIVE_MOVE_KV_CACHE"] = "1"
    worker = find_module("sglang.srt.speculative.ngram_worker")
    # Some releases choose this kernel as the worker is imported.
    worker.NgramCorpus, worker.reconstruct_indices_from_tree_mask = _Corpus, in_triton
    _attend_to_chains()
