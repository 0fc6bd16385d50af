"""A model family: the form of its layers, the names in its checkpoints, and what can be done with it.

The defaults describe a plain decoder. A family's own file sets the fields, and overrides the methods, that differ.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from ..cases.noise import Floats
from ..cases.types import Dtype, Layer, Model
from . import sites
from .published import PublishedConfig
from .sites import Site

# Whether each rule holds, and what to say if it does not.
Rules = Iterator[tuple[object, str]]
Config = dict[str, Any]

DENSE = Layer("attention", "dense")
MOE = Layer("attention", "moe")

# Of the activation "clamped-swiglu".
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


@dataclass(frozen=True)
class InSglang:
    """What a worker needs to build SGLang's own class for a family."""

    module: str = ""
    # Server arguments and environment variables that SGLang's launcher would set for it.
    arguments: tuple[tuple[str, str], ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    # Modules that it imports on first use.
    imported_late: tuple[str, ...] = ()
    # The class of its vision tower, for which a stand-in is put.
    vision_tower: str | None = None
    # A function that looks for a quantization config in the checkpoint's folder, which a case does not have.
    quantization_lookup: str | None = None
    # The module that picks the form of latent attention for each attention backend.
    attention_forms: str | None = None


@dataclass(frozen=True)
class Family:
    # The first is the most typical.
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

    # As a case names it, and as config.json's model_type unless `hf_config` says otherwise.
    name: str = ""
    # Families are listed from the simplest up. Strategies favour the simplest, and findings shrink towards it.
    complexity: int = 100
    # The classes that a config of this family may name. A case's config names the first.
    architectures: tuple[str, ...] = ()
    other_model_types: tuple[str, ...] = ()
    sglang: InSglang = InSglang()

    # The suite can drive its whole forward pass, and transformers gives its logprobs.
    whole_forward: bool = False
    dp_attention: bool = False
    # SGLang can load its unquantized weights under expert parallelism.
    loads_under_ep: bool = True
    # SGLang's loader takes FP8 and INT8 weights as they are.
    loads_8_bits: bool = False
    # Whether a model of the family may have these.
    output_gate: bool = False
    attention_bias: bool = False
    whole_dense_mlps: bool = False
    expert_biases: bool = False
    # Queries and keys pass through a norm, head by head.
    head_norms: bool = False
    heads_divide_hidden: bool = False
    # Its config leaves the head size out where that follows from the hidden size.
    infers_head_size: bool = False
    # Every MoE layer has a shared expert, whose width is a multiple of the others'.
    needs_shared_expert: bool = False
    # Its shared experts are a second bank of experts, not one wide MLP.
    shared_expert_bank: bool = False
    # Layers that may come first in a generated model, in any selection.
    optional_layers: tuple[Layer, ...] = ()
    # Targets that SGLang does not serve for this family, and so may refuse.
    unserved_targets: tuple[str, ...] = ()
    # Its usual routed_scaling_factor, if the layer of experts applies that itself on every release.
    routed_scale: float | None = None

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def exact_activation(self) -> bool:
        """Whether inputs can be chosen on which the activation does not round."""
        return self.activation != "clamped-swiglu"

    @property
    def may_have_experts(self) -> bool:
        return any(layer.ffn == "moe" for layer in self.layer_kinds)

    @property
    def always_has_experts(self) -> bool:
        return all(layer.ffn == "moe" for layer in self.layer_kinds)

    def typical_layer(self, moe: bool) -> Layer:
        """A layer that has experts if and only if `moe`, where the family has the choice."""
        return next((layer for layer in self.layer_kinds if (layer.ffn == "moe") == moe), self.layer_kinds[0])

    def stacks(self, moe: bool, deep: bool) -> list[tuple[Layer, ...]]:
        """The layers that a generated model may have: one, or two if `deep`."""
        layer = self.typical_layer(moe)
        return [(layer, layer) if deep else (layer,)]

    def rules(self, model: Model) -> Rules:
        """What this family asks of a model, beyond what its fields say."""
        yield from ()

    def mixer_sites(self, model: Model, index: int, prefix: str) -> list[Site]:
        """The sites of attention, or of whatever the layer has in its place."""
        if model.layers[index].mixer == "none":
            return []
        return sites.attention(model, index, f"{prefix}.{self.attention}")

    def shared_expert_sites(self, model: Model, index: int, parent: str) -> list[Site]:
        return sites.feed_forward(model, index, parent, "shared.", model.shared_inner, self.gated)

    def layer_sites(self, model: Model, index: int) -> list[Site]:
        prefix, kind = f"{self.layer_prefix}.{index}", model.layers[index].ffn
        found, ffn = self.mixer_sites(model, index, prefix), f"{prefix}.{self.ffn}"
        if kind == "dense":
            found += sites.feed_forward(model, index, ffn, "", model.inner, self.gated)
        elif kind == "moe":
            found += sites.feed_forward(
                model, index, f"{ffn}.experts", "experts.", model.expert_inner, self.gated
            )
            if model.shared_inner:
                found += self.shared_expert_sites(model, index, f"{ffn}.{self.shared_expert}")
        return found

    def saved_weights(self, model: Model, site: Site, matrices: list[Floats]) -> dict[str, Floats]:
        """The checkpoint's entries for a site, given the matrix of each part."""
        parts = list(zip(site.parts, matrices, strict=True))
        if site.name == "embed_tokens":
            return {f"{site.path_of(part)}.weight": matrix.T for part, matrix in parts}
        if not site.experts:
            return {f"{site.path_of(part)}.weight": matrix for part, matrix in parts}
        return {
            f"{site.parent}.{expert}.{part.name}.weight": matrix[expert]
            for part, matrix in parts
            for expert in range(site.experts)
        }

    def attention_norms(self, model: Model) -> dict[str, int]:
        """The width of each norm inside attention. Only a whole forward pass needs them."""
        return {"q_norm": model.head_size, "k_norm": model.head_size} if self.head_norms else {}

    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        """The model's config.json."""
        config: Config = {
            "architectures": list(self.architectures[:1]),
            "model_type": self.name,
            "dtype": dtype,
            "vocab_size": model.vocab,
            "hidden_size": model.hidden,
            "intermediate_size": model.inner,
            "num_hidden_layers": len(model.layers),
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.kv_heads,
            "head_dim": model.head_size,
            "hidden_act": "silu",
            "attention_bias": model.attention_bias,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 1024,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
            "tie_word_embeddings": False,
            "bos_token_id": 0,
            "eos_token_id": 1,
            "pad_token_id": None,
        }
        if model.experts:
            config |= {
                "num_experts_per_tok": model.top_k,
                "moe_intermediate_size": model.expert_inner,
                "norm_topk_prob": True,
            }
        if self.infers_head_size and model.hidden == model.heads * model.head_size:
            del config["head_dim"]
        if self.router == "sigmoid":
            config |= {
                "n_routed_experts": model.experts or 1,
                "n_group": 1,
                "topk_group": 1,
                "routed_scaling_factor": model.routed_scale,
            }
        return config

    def read_config(self, config: PublishedConfig) -> dict[str, Any]:
        """A published model's layers, and any other field of `Model` that its config spells in its own way."""
        return {"layers": [self.layer_kinds[0]] * config.depth()}
