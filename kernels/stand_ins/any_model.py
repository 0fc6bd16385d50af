"""What the engine needs on a CPU for models beyond the described families."""

import contextlib
from types import FunctionType
from typing import Any

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner

from ...cases import launch_facts, launches
from ...cases.types import ArchitectureCase
from ...models.family import Config
from ..bridge.features import (
    UTILS,
    Absent,
    around,
    find,
    find_module,
    need,
    replace_everywhere,
    sglang_modules,
)
from ..interpreter import loops
from . import cards
from .usage import note

# Several models accept no attention backend that runs on a CPU, and all accept this one.
_ACCEPTED = "fa3"
_OF_THE_INDEXER = {"wq_b", "wk", "weights_proj"}
_LINEAR_ATTENTION = ("sglang.kernels.ops.attention.fla", "sglang.srt.layers.attention.fla")
_CONVOLUTIONS = (
    "sglang.kernels.ops.mamba.causal_conv1d_triton",
    "sglang.srt.layers.attention.mamba.causal_conv1d_triton",
)


def attention_backend(config: Config) -> str:
    # Latent attention hands its queries over in another form to a backend of that name.
    return "torch_native" if launches.text_of(config).get("kv_lora_rank") else _ACCEPTED


def _attend_in_torch() -> None:
    """SGLang's own torch backend, under that name. It knows no sinks, and a twin's have no weight."""
    note("torch-attention")
    backends = need("ATTENTION_BACKENDS", "sglang.srt.layers.attention.attention_registry")
    backends[_ACCEPTED] = backends["torch_native"]
    kind = need("TorchNativeAttnBackend", "sglang.srt.layers.attention.torch_native_backend")

    def without_sinks(stock: Any) -> Any:
        return lambda *args, sinks=None, **kwargs: stock(*args, **kwargs)

    kind.forward_extend, kind.forward_decode = map(without_sinks, (kind.forward_extend, kind.forward_decode))
    replace_everywhere({need("support_triton", *UTILS): lambda _: False})


def _look_builtins_up_late() -> None:
    """The interpreter replaces `tl.exp` while a kernel runs, and misses a module's `exp = tl.exp`."""

    def late(name: str) -> Any:
        return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)

    find_module(*(f"{package}.op" for package in _LINEAR_ATTENTION))
    for module in sglang_modules():
        for alias, value in list(vars(module).items()):
            if type(value) is FunctionType and tl.core.is_builtin(value) and hasattr(tl, value.__name__):
                vars(module)[alias] = late(value.__name__)


def _interpret_state_kernels() -> None:
    """State-space layers run on SGLang's Triton kernels, each with the first tiles that it would have timed."""
    Autotuner._bench = lambda *_, **__: [0.0] * 3
    loops.for_plain_ranges_too()
    _look_builtins_up_late()
    vars(torch.cpu)["device"] = contextlib.nullcontext
    # It only sizes a norm's blocks.
    if count := find("_get_sm_count", *(f"{package}.layernorm_gated" for package in _LINEAR_ATTENTION)):
        replace_everywhere({count: lambda _: 1})
    home = find_module(*_CONVOLUTIONS)
    for module in sglang_modules():
        if home and module.__name__.endswith("attention.mamba.mamba"):
            for name in ("causal_conv1d_fn", "causal_conv1d_update"):
                vars(module).update(dict.fromkeys((name, f"{name}_triton"), getattr(home, name)))


def _compute_as_cuda_does() -> None:
    """Models rely on two things that the CPU's code lacks: rotation in place, and a product in a wider dtype."""
    rotary = need("RotaryEmbedding", "sglang.srt.layers.rotary_embedding")
    rotate, multiply = rotary.forward_native, torch.mm

    def in_place(module: Any, positions: Any, query: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        rotated = rotate(module, positions, query, key, *args, **kwargs)
        return query.copy_(rotated[0]), key.copy_(rotated[1])

    def widening(left: Any, right: Any, out_dtype: Any = None, **kwargs: Any) -> Any:
        return multiply(left.to(out_dtype or left.dtype), right.to(out_dtype or right.dtype), **kwargs)

    rotary.forward_native, vars(torch)["mm"] = in_place, widening


def _scale_in_the_runner() -> None:
    """On CUDA the experts' runner applies their scaling factor. Elsewhere the block around it does so too."""

    @around(need("ModelRunner", "sglang.srt.model_executor.model_runner"), "load_model")
    def load_model(stock: Any, self: Any) -> None:
        stock(self)
        for block in self.model.modules():
            config = getattr(getattr(block, "experts", None), "moe_runner_config", None)
            if config and config.routed_scaling_factor and hasattr(block, "routed_scaling_factor"):
                block.routed_scaling_factor = 1.0


def _attend_to_every_token(config: Config) -> None:
    """A sparse attention's indexer picks all tokens of so short a prompt. Its kernels need a GPU."""
    is_sparse = find("is_deepseek_dsa", "sglang.srt.configs.model_config") or find(
        "is_deepseek_nsa", "sglang.srt.configs.model_config"
    )
    if is_sparse and launches.text_of(config).get("index_topk"):
        note("no-indexer")
        replace_everywhere({is_sparse: lambda _: False})


def install_for(case: ArchitectureCase) -> None:
    if launches.text_config(case).get("index_topk") and launch_facts.named(case) & _OF_THE_INDEXER:
        raise Absent("LoRA on sparse attention's indexer, which is left out on a CPU")
    install(launches.parsed(case.config), case.gpu)


def install(config: Config, card: str) -> None:
    """Call it in an engine's first process, once the model's class has been imported. It is never undone."""
    _attend_in_torch()
    _interpret_state_kernels()
    _compute_as_cuda_does()
    _scale_in_the_runner()
    _attend_to_every_token(config)
    cards.fuse_as_on(card, launches.text_of(config).get("quantization_config"))
