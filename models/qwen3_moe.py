"""Qwen3-MoE: plain attention, and gated experts in every layer."""

from typing import Any

from ..cases.types import Dtype, Model
from .family import MOE, Config, Family, InSglang
from .published import CannotBuild, PublishedConfig


class Qwen3Moe(Family):
    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        return super().hf_config(model, dtype) | {"num_experts": model.experts}

    def read_config(self, config: PublishedConfig) -> dict[str, Any]:
        if config.values.get("mlp_only_layers") or config.count("decoder_sparse_step", default=1) != 1:
            raise CannotBuild("a Qwen3-MoE with dense layers")
        return super().read_config(config)


FAMILY = Qwen3Moe(
    name="qwen3_moe",
    complexity=20,
    architectures=("Qwen3MoeForCausalLM",),
    sglang=InSglang("sglang.srt.models.qwen3_moe"),
    layer_kinds=(MOE,),
    whole_forward=True,
    dp_attention=True,
    head_norms=True,
    loads_8_bits=True,
    infers_head_size=True,
)
