"""Ranks that share their requests must schedule the same batches. Otherwise they wait for each other for ever."""

import hashlib
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...bridge.failures import RanksDisagree
from ...bridge.features import around, first_attribute, need
from ...stand_ins import ranks

# The last stage of a pipeline is never so far behind the first.
_PLANS_KEPT = 64
# A link's target has room for 4,095 bytes.
_LONGEST_CHOICE = 4000


def _choice_in(plan: Any) -> str:
    batch = getattr(plan, "batch_to_run", plan)
    if batch is None or not batch.reqs:
        return "nothing"
    requests = ", ".join(request.rid.rstrip(".") for request in batch.reqs)
    if batch.forward_mode.is_decode():
        return f"a decode of {requests}"
    return f"a prefill of {batch.extend_num_tokens} tokens of {requests}"


def _compare(notes: str, choice: str) -> None:
    """The first rank to make a plan leaves its choice as a link, in one step. No rank waits for another."""
    own, link = f"rank {dist.get_rank()} schedules {choice[:_LONGEST_CHOICE]}", Path(f"{notes}-{ranks.plans}")
    Path(f"{notes}-{ranks.plans - _PLANS_KEPT}").unlink(missing_ok=True)
    try:
        link.symlink_to(own)
        return
    except FileExistsError:
        first = str(link.readlink())
    if first.split()[2:] != own.split()[2:]:
        raise RanksDisagree(", and ".join(sorted((first, own))))


def watch(folder: Path) -> None:
    """Call it in an engine's first process."""

    @around(need("Scheduler", "sglang.srt.managers.scheduler"), "__init__")
    def init(stock: Any, scheduler: Any, server_args: Any, port_args: Any, *args: Any, **kwargs: Any) -> None:
        stock(scheduler, server_args, port_args, *args, **kwargs)
        inbox = first_attribute(port_args, "scheduler_input_ipc_name")
        notes = f"{folder}/plan-{hashlib.sha256(inbox.encode()).hexdigest()[:8]}"

        def compared(stock: Any, *args: Any, **kwargs: Any) -> Any:
            plan = stock(*args, **kwargs)
            _compare(notes, _choice_in(plan))
            return plan

        if dist.get_world_size() > 1:
            around(scheduler, "get_next_batch_to_run")(compared)
