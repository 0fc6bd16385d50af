"""Lets one rank of a wide layout be built alone, on torch's fake process group."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from .usage import note


@contextlib.contextmanager
def absent_peers(rank: int, size: int, wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if size > 1:
        note("absent-peers")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    stock = dist.new_group

    def new_fake_group(ranks: list[int], **_: Any) -> Any:
        return stock(ranks, backend="fake") if rank in ranks else None

    dist.new_group = new_fake_group  # type: ignore[assignment]
    try:
        yield
    finally:
        dist.new_group = stock
