"""What tells one model family from another: names in its checkpoints and the form of its layers."""

from dataclasses import dataclass
from typing import Literal

from .types import Layer

DENSE = Layer("attention", "dense")
MOE = Layer("attention", "moe")


@dataclass(frozen=True)
class Family:
    layer_kinds: tuple[Layer, ...]
    layer_prefix: str = "model.layers"
    embedding: str = "model.embed_tokens"
    attention: str = "self_attn"
    ffn: str = "mlp"
    # The shared expert's module name, if the family has one.
    shared_expert: str | None = None
    latent_attention: bool = False
    activation: Literal["silu", "relu2", "clamped-swiglu"] = "silu"
    router: Literal["softmax", "sigmoid"] = "softmax"
    # Gate and up rows alternate in the experts' fused weight.
    interleaved: bool = False
    # Only the sizing and slicing of its decoder layers are described.
    pool_only: bool = False

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"


FAMILIES = {
    "llama": Family(layer_kinds=(DENSE,)),
    "qwen3_moe": Family(layer_kinds=(MOE,)),
    "qwen3_5": Family(
        layer_kinds=(MOE, DENSE, Layer("linear", "moe"), Layer("linear", "dense")),
        layer_prefix="model.language_model.layers",
        embedding="model.language_model.embed_tokens",
        shared_expert="shared_expert",
    ),
    "deepseek_v3": Family(
        layer_kinds=(MOE, DENSE),
        shared_expert="shared_experts",
        latent_attention=True,
        router="sigmoid",
    ),
    "nemotron_h": Family(
        layer_kinds=(
            Layer("attention", "none"),
            Layer("none", "moe"),
            Layer("none", "dense"),
            Layer("mamba", "none"),
        ),
        layer_prefix="backbone.layers",
        embedding="backbone.embeddings",
        attention="mixer",
        ffn="mixer",
        shared_expert="shared_experts",
        activation="relu2",
        router="sigmoid",
    ),
    "gpt_oss": Family(layer_kinds=(MOE,), activation="clamped-swiglu", interleaved=True),
    "inkling": Family(
        layer_kinds=(Layer("attention", "none"), MOE),
        attention="attn",
        shared_expert="shared_experts",
        pool_only=True,
    ),
}

SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0
