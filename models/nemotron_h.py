"""Nemotron-H: each layer is one of attention, Mamba, an MLP or experts. Nothing is gated."""

from typing import Any

import numpy as np

from ..cases.noise import Floats
from ..cases.types import Dtype, Layer, Model
from .family import Config, Family, InSglang
from .published import CannotBuild, PublishedConfig
from .sites import MAMBA_STATE, Part, Site, output_projection

_ATTENTION = Layer("attention", "none")
_EXPERTS = Layer("none", "moe")
_MLP = Layer("none", "dense")
_MAMBA = Layer("mamba", "none")
# A config lists its layers in one of these two ways.
_BY_SYMBOL = {"*": _ATTENTION, "E": _EXPERTS, "-": _MLP, "M": _MAMBA}
_BY_NAME = {
    "attention": _ATTENTION,
    "full_attention": _ATTENTION,
    "moe": _EXPERTS,
    "mlp": _MLP,
    "mamba": _MAMBA,
    "linear_attention": _MAMBA,
}


class NemotronH(Family):
    def stacks(self, moe: bool, deep: bool) -> list[tuple[Layer, ...]]:
        return [(_ATTENTION, _EXPERTS) if moe else (_ATTENTION,)]

    def mixer_sites(self, model: Model, index: int, prefix: str) -> list[Site]:
        if model.layers[index] != _MAMBA:
            return super().mixer_sites(model, index, prefix)
        parent, width = f"{prefix}.{self.attention}", model.state_heads * model.state_size
        parts = (Part("mamba.gate_proj", width), Part("mamba.x_proj", width))
        first = Site(
            "in_proj",
            index,
            parent,
            parts,
            model.hidden,
            "outputs",
            "attention",
            comes_whole=True,
            open_ended=True,
        )
        return [first, output_projection(model, index, parent, "out_proj", width)]

    def saved_weights(self, model: Model, site: Site, matrices: list[Floats]) -> dict[str, Floats]:
        if site.name != "in_proj":
            return super().saved_weights(model, site, matrices)
        # Mamba's B and C for each group, and a time step for each head.
        unadapted = np.zeros((2 * model.state_key_heads * MAMBA_STATE + model.state_heads, model.hidden))
        return {f"{site.parent}.in_proj.weight": np.concatenate([*matrices, unadapted])}

    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        symbol_of = {layer: symbol for symbol, layer in _BY_SYMBOL.items()}
        return super().hf_config(model, dtype) | {
            "hybrid_override_pattern": "".join(symbol_of[layer] for layer in model.layers),
            "mlp_hidden_act": "relu2",
            "n_shared_experts": 1 if model.shared_inner else 0,
            "moe_shared_expert_intermediate_size": model.shared_inner or model.expert_inner,
            "mamba_num_heads": model.state_heads,
            "mamba_head_dim": model.state_size,
            "mamba_n_groups": model.state_key_heads,
            "n_groups": model.state_key_heads,
            "ssm_state_size": MAMBA_STATE,
        }

    def read_config(self, config: PublishedConfig) -> dict[str, Any]:
        if config.values.get("moe_latent_size"):
            raise CannotBuild("experts behind a latent projection")
        if config.values.get("hybrid_override_pattern"):
            layers = config.per_layer("hybrid_override_pattern", _BY_SYMBOL)
        elif config.values.get("layers_block_type"):
            layers = config.per_layer("layers_block_type", _BY_NAME)
        else:
            raise config.lacks("hybrid_override_pattern")
        shared = config.count("moe_shared_expert_intermediate_size", default=0, least=0)
        return {
            "layers": layers,
            "shared_inner": shared * config.count("n_shared_experts", default=1, least=0),
            "state_heads": config.count("mamba_num_heads"),
            "state_key_heads": config.count("n_groups", "mamba_n_groups"),
            "state_size": config.count("mamba_head_dim"),
        }


FAMILY = NemotronH(
    name="nemotron_h",
    complexity=50,
    architectures=("NemotronHForCausalLM",),
    sglang=InSglang("sglang.srt.models.nemotron_h"),
    layer_kinds=(_ATTENTION, _EXPERTS, _MLP, _MAMBA),
    optional_layers=(_MLP, _MAMBA),
    layer_prefix="backbone.layers",
    embedding="backbone.embeddings",
    attention="mixer",
    ffn="mixer",
    shared_expert="shared_experts",
    activation="relu2",
    router="sigmoid",
    dp_attention=True,
    unserved_targets=("up_proj", "shared.up_proj", "embeddings"),
)
