"""Inkling: attention with a fourth projection, and a bank of shared experts. Only its pool is described."""

from dataclasses import replace

from ..cases.types import Dtype, Layer, Model
from . import sites
from .family import MOE, Config, Family, InSglang, Rules
from .sites import Part, Site


class Inkling(Family):
    def rules(self, model: Model) -> Rules:
        yield len(set(model.layers)) == 1, "Inkling has experts in every layer or in none"
        yield (
            model.shared_inner % model.expert_inner == 0 and model.shared_inner != model.expert_inner,
            "Inkling has no shared expert or several, each as wide as the others",
        )
        yield not model.shared_inner or model.expert_inner % 8 == 0, "widths must be multiples of 8"

    def mixer_sites(self, model: Model, index: int, prefix: str) -> list[Site]:
        parent = f"{prefix}.{self.attention}"
        plain, output = sites.attention(model, index, parent)
        query, key, value = plain.parts
        parts = (
            replace(query, target="wq_du"),
            replace(key, target="wk_dv"),
            replace(value, target="wv_dv"),
            # For relative positions.
            Part("wr_du", model.heads * model.rope_size),
        )
        return [
            replace(plain, name="qkvr", parts=parts, comes_whole=True),
            sites.output_projection(model, index, parent, "wo_ud", output.inputs),
        ]

    def shared_expert_sites(self, model: Model, index: int, parent: str) -> list[Site]:
        each = sites.feed_forward(model, index, parent, "shared.", model.expert_inner, self.gated)
        return [replace(site, experts=model.shared_inner // model.expert_inner) for site in each]

    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        text = super().hf_config(model, dtype)
        outer = {"architectures": text.pop("architectures"), "model_type": "inkling_mm_model", "dtype": dtype}
        text |= {"model_type": "inkling_model", "d_rel": model.rope_size, "dense_mlp_idx": len(model.layers)}
        if model.experts:
            text |= {
                "dense_mlp_idx": 0,
                "intermediate_size": text.pop("moe_intermediate_size"),
                "n_routed_experts": model.experts,
                "n_shared_experts": model.shared_inner // model.expert_inner,
                "shared_expert_sink": bool(model.shared_inner),
            }
        return outer | {"text_config": text}


FAMILY = Inkling(
    name="inkling",
    complexity=70,
    architectures=("InklingForConditionalGeneration",),
    sglang=InSglang(
        "sglang.srt.models.inkling",
        arguments=(("mamba_radix_cache_strategy", "extra_buffer"),),
        environment=(("SGLANG_ENABLE_UNIFIED_RADIX_TREE", "1"),),
        imported_late=("sglang.srt.models.inkling_common.dense_mlp",),
        quantization_lookup="sglang.srt.models.inkling_common.quantization.get_quantization_config",
    ),
    layer_kinds=(Layer("attention", "none"), MOE),
    attention="attn",
    shared_expert="shared_experts",
    shared_expert_bank=True,
    pool_only=True,
)
