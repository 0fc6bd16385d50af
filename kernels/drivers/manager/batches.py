"""Takes a batch through SGLang's own construction of a ForwardBatch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ...bridge.features import call, find_module, need
from ...stand_ins import attention
from ...stand_ins.stubs import Stub


def construct(runner: Stub, scheduled: Stub) -> Any:
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    hidden_mode = scheduled.capture_hidden_mode
    return call(
        ForwardBatch.init_new,
        scheduled,
        runner,
        capture_hidden_mode=hidden_mode,
        return_hidden_states_before_norm=False,
    )


def pad_for_dp(runner: Stub, forward_batch: Any) -> None:
    """Newer releases also gather the adapter ids here."""
    real_runner = need("ModelRunner", "sglang.srt.model_executor.model_runner")
    if hasattr(real_runner, "_prepare_eager_forward_batch"):
        real_runner._prepare_eager_forward_batch(runner, forward_batch)
    else:
        forward_batch.prepare_mlp_sync_batch(runner)


@contextlib.contextmanager
def forward_pass(runner: Stub, forward_batch: Any, request_lengths: list[int]) -> Iterator[None]:
    attention.request_lengths[:] = request_lengths
    contexts = find_module("sglang.srt.model_executor.forward_context")
    with contextlib.ExitStack() as stack:
        if contexts:
            context = contexts.ForwardContext(attn_backend=runner.attn_backend)
            stack.enter_context(call(contexts.forward_context, context, forward_batch=forward_batch))
        yield
