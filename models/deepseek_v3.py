"""DeepSeek-V3 and Kimi K2: latent attention, dense layers first, then experts beside a shared one."""

from typing import Any

from ..cases.types import Dtype, Layer, Model
from .family import DENSE, MOE, Config, Family, InSglang, Rules
from .published import CannotBuild, PublishedConfig
from .sites import Part, Site, output_projection


class DeepseekV3(Family):
    def stacks(self, moe: bool, deep: bool) -> list[tuple[Layer, ...]]:
        last = self.typical_layer(moe)
        return [(DENSE, last) if deep else (last,)]

    def rules(self, model: Model) -> Rules:
        has_experts = [layer.ffn == "moe" for layer in model.layers]
        yield has_experts == sorted(has_experts), "DeepSeek's dense layers come first"

    def mixer_sites(self, model: Model, index: int, prefix: str) -> list[Site]:
        parent = f"{prefix}.{self.attention}"
        latents = (
            Part("q_a_proj", model.q_latent),
            Part("kv_a_proj_with_mqa", model.kv_latent + model.rope_size),
        )
        query = (Part("q_b_proj", model.heads * (model.head_size + model.rope_size)),)
        key_value = (Part("kv_b_proj", model.heads * 2 * model.head_size),)
        return [
            Site("fused_qkv_a_proj_with_mqa", index, parent, latents, model.hidden, "none", "attention"),
            Site("q_b_proj", index, parent, query, model.q_latent, "outputs", "attention"),
            Site("kv_b_proj", index, parent, key_value, model.kv_latent, "outputs", "attention"),
            output_projection(model, index, parent, "o_proj", model.heads * model.head_size),
        ]

    def attention_norms(self, model: Model) -> dict[str, int]:
        return {"q_a_layernorm": model.q_latent, "kv_a_layernorm": model.kv_latent}

    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        return super().hf_config(model, dtype) | {
            "num_key_value_heads": model.heads,
            "head_dim": model.rope_size,
            "q_lora_rank": model.q_latent,
            "kv_lora_rank": model.kv_latent,
            "qk_nope_head_dim": model.head_size,
            "qk_rope_head_dim": model.rope_size,
            "v_head_dim": model.head_size,
            "first_k_dense_replace": model.layers.count(DENSE),
            "moe_layer_freq": 1,
            "n_shared_experts": model.shared_inner // model.expert_inner,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
        }

    def read_config(self, config: PublishedConfig) -> dict[str, Any]:
        head_size = config.count("qk_nope_head_dim")
        if not config.values.get("q_lora_rank") or config.count("v_head_dim") != head_size:
            raise CannotBuild("latent attention without q_lora_rank, or with a v_head_dim of its own")
        if config.count("moe_layer_freq", default=1) != 1:
            raise CannotBuild("a model whose moe_layer_freq is not 1")
        dense = config.count("first_k_dense_replace", default=0, least=0)
        shared = config.count("n_shared_experts", default=1, least=0)
        return {
            "layers": [DENSE if index < dense else MOE for index in range(config.depth())],
            "kv_heads": 1,
            "head_size": head_size,
            "rope_size": config.count("qk_rope_head_dim"),
            "q_latent": config.count("q_lora_rank"),
            "kv_latent": config.count("kv_lora_rank"),
            "shared_inner": shared * config.count("moe_intermediate_size") if shared else 0,
        }


FAMILY = DeepseekV3(
    name="deepseek_v3",
    complexity=40,
    architectures=("DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"),
    other_model_types=("kimi_k2", "kimi_k25"),
    sglang=InSglang(
        "sglang.srt.models.deepseek_v2",
        attention_forms="sglang.srt.models.deepseek_common.attention_backend_handler",
    ),
    layer_kinds=(MOE, DENSE),
    shared_expert="shared_experts",
    latent_attention=True,
    router="sigmoid",
    whole_forward=True,
    dp_attention=True,
    whole_dense_mlps=True,
    routed_scale=2.5,
    needs_shared_expert=True,
)
