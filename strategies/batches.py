"""Draws batches for a server in some state."""

from collections.abc import Collection

from ..cases.history import History
from ..cases.types import Batch, Mode, Model, Request
from . import space
from .space import Draw, one_in, pick, some


def _length(draw: Draw, mode: Mode, drafts: int, long: bool) -> int:
    if mode != "prefill":
        return drafts if mode == "verify" else 1
    return pick(draw, space.current().large_tokens if long else space.current().tokens)


def _asker(draw: Draw, history: History, so_far: list[Request]) -> int | None:
    """An adapter that still fits the pool beside those of the batch so far."""
    askers = [*history.loaded, *history.loaded, None]
    return pick(draw, [adapter for adapter in askers if history.fits([*so_far, Request(adapter)])])


def batch(
    draw: Draw, model: Model, history: History, mode: Mode, large: Collection[str] = (), drafts: int = 2
) -> Batch:
    many = "tokens" in large and (mode != "prefill" or one_in(draw, 4))
    requests: list[Request] = []
    for position in range(pick(draw, (9, 17, 33) if many else (1, 2, 3, 4))):
        if position >= 8:
            requests.append(requests[position * 5 % 8])
            continue
        tokens = _length(draw, mode, drafts, "tokens" in large and not many and position < 2)
        empty = position > 0 and mode == "prefill" and one_in(draw, 12)
        requests.append(Request(_asker(draw, history, requests), 0 if empty else tokens))
    if one_in(draw, 2):
        requests.reverse()
    idle = model.top_k < model.experts and one_in(draw, 3)
    # The last experts, where an overrun leaves the tensor.
    busy = some(draw, range(model.experts)[-max(8, model.top_k) :], model.top_k) if idle else ()
    return Batch(
        tuple(requests), mode, busy_experts=busy, scores_prompt=mode == "prefill" and one_in(draw, 2)
    )


def dp_batch(draw: Draw, history: History, dp: int, mode: Mode, mixed: bool = True) -> Batch:
    """Ranks hold different numbers of tokens, or none, and may decode while others prefill."""
    busy = some(draw, range(dp)) if one_in(draw, 2) else tuple(range(dp))
    decoding = some(draw, busy[1:], 0) if mixed and mode == "prefill" and one_in(draw, 3) else ()
    requests: list[Request] = []
    for rank in busy:
        for _ in range(pick(draw, (1, 1, 2, 3))):
            tokens = _length(draw, "decode" if rank in decoding else mode, 1, long=False)
            requests.append(Request(_asker(draw, history, requests), tokens, rank))
    return Batch(tuple(requests), mode, decoding_ranks=decoding)
