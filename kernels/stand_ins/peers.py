"""What stands in for the other ranks of a layout, and for the way to them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist


@contextlib.contextmanager
def absent_peers(rank: int, size: int, wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    stock = dist.new_group

    def new_fake_group(ranks: list[int], **_: Any) -> Any:
        return stock(ranks, backend="fake") if rank in ranks else None

    with mock.patch.object(dist, "new_group", new_fake_group):
        yield


def plain_collectives(state: Any) -> contextlib.AbstractContextManager[object]:
    """Groups built inside use torch.distributed alone, and none of SGLang's own communicators."""
    stock = state.GroupCoordinator.__init__

    def initialize(group: Any, *args: Any, **kwargs: Any) -> None:
        stock(group, *args, **kwargs | {name: False for name in kwargs if name.startswith("use_")})

    return mock.patch.object(state.GroupCoordinator, "__init__", initialize)
