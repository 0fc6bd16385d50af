"""Puts a case's server arguments and process groups in force, as SGLang's scheduler does at start-up."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ...cases import server_flags
from ...cases.server_flags import Flags, Variables
from ...cases.types import Layout, ServingCase
from ...models.registry import family_of
from ..cuda import gpu
from ..place import Place
from ..stand_ins.peers import absent_peers, plain_collectives
from ..stand_ins.usage import note
from .features import Absent, SetUpError, call, find, need, need_module, parameters
from .files import torch_dtype

_CONTEXT = "sglang.srt.runtime_context"
_DP_ATTENTION = "sglang.srt.layers.dp_attention"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankContext(Place):
    """One rank of a layout. Without a rendezvous, the other ranks do not exist."""

    layout: Layout

    @property
    def gpu(self) -> int:
        return self.gpus[self.rank % len(self.gpus)] if self.gpus else 0

    @property
    def dp_rank(self) -> int:
        return self.rank // self.layout.attention_tp


_taken: RankContext | None = None
_served: ServingCase | None = None


@functools.cache
def server_fields() -> frozenset[str]:
    from sglang.srt.server_args import ServerArgs

    return frozenset(getattr(ServerArgs, "__struct_fields__", None) or ServerArgs.__dataclass_fields__)


def spelled(flags: Flags) -> Flags:
    return server_flags.spelled(flags, server_fields())


def offered(flags: Flags) -> Flags:
    """Leaves out the flags that this release lacks."""
    return {name: value for name, value in flags.items() if name in server_fields()}


def required(flags: Flags) -> Flags:
    if lacking := sorted(flags.keys() - server_fields()):
        raise Absent(f"this release has no --{lacking[0].replace('_', '-')}", f"ServerArgs.{lacking[0]}")
    return flags


def require_backend(name: str) -> None:
    if name not in need("LORA_SUPPORTED_BACKENDS", "sglang.srt.lora.backend.lora_registry"):
        raise Absent(f"this release has no {name} backend", "LORA_SUPPORTED_BACKENDS")


def engine_class() -> Any:
    return need("Engine", "sglang.srt.entrypoints.engine")


def can_pin_tensors() -> bool:
    return "pinned" in parameters(engine_class().load_lora_adapter_from_tensors)


def require_pinned_tensors() -> None:
    if not can_pin_tensors():
        message = "this release's Engine cannot pin an adapter that it sends as tensors"
        raise Absent(message, "load_lora_adapter_from_tensors(pinned)")


def _server_args(case: ServingCase, device: str, **further: Any) -> Any:
    from sglang.srt.server_args import ServerArgs

    flags = required(spelled(server_flags.of_model(case) | server_flags.of_lora(case)))
    graph_config = find("default_cuda_graph_config", "sglang.srt.model_executor.cuda_graph_config")
    # The path "dummy" skips the resolution that would need a GPU and a real checkpoint, and would set these.
    resolved = {
        "enable_lora_overlap_loading": False,
        "attention_backend": "torch_native",
        "disable_custom_all_reduce": True,
        "cuda_graph_config": graph_config and graph_config(),
        "chunked_prefill_size": 8192,
        "page_size": 1,
        "device": device,
    }
    flags |= offered(resolved | dict(family_of(case.model).sglang.arguments))
    return ServerArgs(model_path="dummy", **flags, **further)


@contextlib.contextmanager
def with_replicas(case: ServingCase, context: RankContext, arguments: Any) -> Iterator[Any]:
    """Yields the arguments of a server like this one, but with two data-parallel replicas, and puts them in force."""
    replicated = _server_args(case, context.device, dp_size=2)
    _publish(replicated, context)
    try:
        yield replicated
    finally:
        _publish(arguments, context)


def _publish(arguments: Any, context: RankContext) -> None:
    if publish := find("publish", _CONTEXT):
        spawn_ranks = find("SpawnRanks", _CONTEXT)
        ranks = spawn_ranks and call(spawn_ranks, world_rank=context.rank, gpu_id=context.gpu)
        call(publish, arguments, role="scheduler", ranks=ranks)
    else:
        need("set_global_server_args_for_scheduler", "sglang.srt.server_args")(arguments)


def leave() -> None:
    global _taken
    state = need_module("sglang.srt.distributed.parallel_state")
    _taken = None
    if torch.distributed.is_initialized():
        state.destroy_model_parallel()
        state.destroy_distributed_environment()
    for name, value in list(vars(state).items()):
        # Some releases forget a few of their groups in the teardown.
        if isinstance(value, state.GroupCoordinator):
            setattr(state, name, None)
    if reset := find("reset_context", _CONTEXT):
        reset()


def _join(context: RankContext) -> None:
    state = need_module("sglang.srt.distributed.parallel_state")
    layout = context.layout
    if len(set(context.gpus)) < len(context.gpus):
        gpu.share_among_ranks()
    with absent_peers(context.rank, layout.tp, wanted=context.rendezvous is None), plain_collectives(state):
        state.init_distributed_environment(
            world_size=layout.tp,
            rank=context.rank,
            local_rank=context.gpu,
            distributed_init_method=context.rendezvous,
            backend=context.collectives if context.rendezvous else "gloo",
        )
        call(
            state.initialize_model_parallel,
            tensor_model_parallel_size=layout.tp,
            expert_model_parallel_size=layout.ep,
            attention_data_parallel_size=layout.dp,
        )


def group(name: str) -> Any:
    """SGLang's coordinator of "tp", "attn_tp", "moe_ep" or "moe_tp"."""
    getter = find(f"get_{name}_group", "sglang.srt.distributed.parallel_state")
    return getter() if getter else getattr(need("get_parallel", _CONTEXT)(), f"{name}_group")


def _verify(context: RankContext) -> None:
    layout, rank = context.layout, context.rank
    if context.rendezvous is None and layout.tp > 1:
        note("absent-peers")
    wanted = {
        "tp": (layout.tp, rank),
        "attn_tp": (layout.attention_tp, rank % layout.attention_tp),
        "moe_ep": (layout.ep, rank // layout.moe_tp),
        "moe_tp": (layout.moe_tp, rank % layout.moe_tp),
    }
    found = {name: (group(name).world_size, group(name).rank_in_group) for name in wanted}
    if found != wanted:
        raise SetUpError(f"asked for groups (size, rank) {wanted}, got {found}")


def set_environment(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def enter(case: ServingCase, context: RankContext, config: Any) -> Any:
    """Returns the server arguments. Process groups last for as long as the context stays the same."""
    global _taken, _served
    _served = None
    set_environment(server_flags.variables_of(case.server))
    arguments = _server_args(case, context.device)
    if context != _taken:
        leave()
    _publish(arguments, context)
    if context != _taken:
        _join(context)
        _taken = context
    text = config.get_text_config()
    model_config = SimpleNamespace(
        hf_config=config, hidden_size=text.hidden_size, dtype=torch_dtype(case.server.dtype)
    )
    initializers: list[Callable[..., None] | None] = [
        find("initialize_dp_attention", _DP_ATTENTION),
        find("init_dp_gathered_buffer", _DP_ATTENTION),
        find("initialize_moe_config", "sglang.srt.layers.moe.utils"),
    ]
    for initialize in filter(None, initializers):
        call(initialize, server_args=arguments, model_config=model_config)
    _verify(context)
    _served = case
    return arguments


def is_in_force(case: ServingCase, context: RankContext) -> bool:
    return _served is case and _taken == context
