"""The collectives over uneven shares, which SGLang has for its own NCCL wrapper alone."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from .usage import note


def _own_rows(group: Any, sizes: list[int]) -> slice:
    start = sum(sizes[: group.rank_in_group])
    return slice(start, start + sizes[group.rank_in_group])


def _reduce_scatterv(group: Any, input_: Any, output: Any = None, sizes: list[int] | None = None) -> Any:
    note("collectives")
    total = input_.clone()
    torch.distributed.all_reduce(total, group=group.device_group)
    share = total[_own_rows(group, sizes or [len(total) // group.world_size] * group.world_size)]
    return share if output is None else output.copy_(share)


def _all_gatherv(group: Any, input_: Any, sizes: list[int] | None = None, output: Any = None) -> list[Any]:
    note("collectives")
    gathered = []
    for share in [input_] if isinstance(input_, torch.Tensor) else input_:
        rows = sizes or [len(share)] * group.world_size
        whole = share.new_zeros(sum(rows), *share.shape[1:])
        whole[_own_rows(group, rows)] = share
        torch.distributed.all_reduce(whole, group=group.device_group)
        gathered.append(whole if output is None else output.copy_(whole))
    return gathered


def install(undo: ExitStack) -> None:
    from sglang.srt.distributed.parallel_state import GroupCoordinator

    for name, method in {"reduce_scatterv": _reduce_scatterv, "all_gatherv": _all_gatherv}.items():
        undo.enter_context(mock.patch.object(GroupCoordinator, name, method, create=True))
