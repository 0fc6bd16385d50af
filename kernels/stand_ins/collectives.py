"""The collectives over uneven shares, which SGLang has for its own NCCL wrapper alone. They assert what it does."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from .usage import note


def _into(output: Any, result: Any) -> Any:
    assert output is None or output.shape == result.shape
    return result if output is None else output.copy_(result)


def _own_rows(group: Any, sizes: list[int]) -> slice:
    assert len(sizes) == group.world_size
    start = sum(sizes[: group.rank_in_group])
    return slice(start, start + sizes[group.rank_in_group])


def _reduce_scatterv(group: Any, input_: Any, output: Any = None, sizes: list[int] | None = None) -> Any:
    note("collectives")
    assert len(input_) == sum(sizes) if sizes else not len(input_) % group.world_size
    total = input_.clone()
    torch.distributed.all_reduce(total, group=group.device_group)
    share = total[_own_rows(group, sizes or [len(total) // group.world_size] * group.world_size)]
    return _into(output, share)


def _all_gatherv(group: Any, input_: Any, sizes: list[int] | None = None, output: Any = None) -> list[Any]:
    note("collectives")
    gathered = []
    for share in [input_] if isinstance(input_, torch.Tensor) else input_:
        rows = sizes or [len(share)] * group.world_size
        assert len(share) == rows[group.rank_in_group]
        whole = share.new_zeros(sum(rows), *share.shape[1:])
        whole[_own_rows(group, rows)] = share
        torch.distributed.all_reduce(whole, group=group.device_group)
        gathered.append(_into(output, whole))
    return gathered


def install(undo: ExitStack) -> None:
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    for name, method in {"reduce_scatterv": _reduce_scatterv, "all_gatherv": _all_gatherv}.items():
        undo.enter_context(mock.patch.object(GroupCoordinator, name, method, create=True))
