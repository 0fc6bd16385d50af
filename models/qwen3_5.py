"""Qwen3.5: linear attention, with gated full attention at intervals, inside a vision-language model."""

from typing import Any

import numpy as np

from ..cases.noise import Floats
from ..cases.types import Dtype, Layer, Model
from .family import DENSE, MOE, Config, Family, InSglang, Rules
from .published import CannotBuild, PublishedConfig
from .sites import Part, Site, output_projection

_LAYER_TYPES = {"linear_attention": "linear", "full_attention": "attention"}


def _interval(model: Model) -> int:
    """How many layers there are up to the first with full attention."""
    return [*(layer.mixer for layer in model.layers), "attention"].index("attention") + 1


class Qwen35(Family):
    def stacks(self, moe: bool, deep: bool) -> list[tuple[Layer, ...]]:
        full = self.typical_layer(moe)
        linear = Layer("linear", full.ffn)
        return [(linear, full)] if deep else [(full,), (linear,)]

    def rules(self, model: Model) -> Rules:
        yield len({layer.ffn for layer in model.layers}) == 1, "Qwen3.5 is either dense or MoE throughout"
        full = [layer.mixer == "attention" for layer in model.layers]
        regular = [(index + 1) % _interval(model) == 0 for index in range(len(full))]
        yield full == regular, "Qwen3.5's full attention comes at intervals"

    def mixer_sites(self, model: Model, index: int, prefix: str) -> list[Site]:
        if model.layers[index].mixer != "linear":
            return super().mixer_sites(model, index, prefix)
        parent = f"{prefix}.linear_attn"
        keys, values = model.state_key_heads * model.state_size, model.state_heads * model.state_size
        widths = {"q": keys, "k": keys, "v": values, "z": values}
        parts = tuple(Part(f"in_proj_{letter}", rows) for letter, rows in widths.items())
        first = Site(
            "in_proj_qkvz",
            index,
            parent,
            parts,
            model.hidden,
            "outputs",
            "attention",
            fusable=True,
            comes_whole=True,
        )
        return [first, output_projection(model, index, parent, "out_proj", values)]

    def saved_weights(self, model: Model, site: Site, matrices: list[Floats]) -> dict[str, Floats]:
        if site.name != "in_proj_qkvz":
            return super().saved_weights(model, site, matrices)
        *qkv, z = matrices
        return {
            f"{site.parent}.in_proj_qkv.weight": np.concatenate(qkv),
            f"{site.parent}.in_proj_z.weight": z,
        }

    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        dense_class, moe_class = self.architectures
        model_type = "qwen3_5_moe" if model.experts else "qwen3_5"
        type_of = {mixer: name for name, mixer in _LAYER_TYPES.items()}
        text = super().hf_config(model, dtype) | {
            "model_type": f"{model_type}_text",
            "attn_output_gate": model.output_gate,
            "layer_types": [type_of[layer.mixer] for layer in model.layers],
            "full_attention_interval": _interval(model),
            "linear_num_key_heads": model.state_key_heads,
            "linear_num_value_heads": model.state_heads,
            "linear_key_head_dim": model.state_size,
            "linear_value_head_dim": model.state_size,
            "partial_rotary_factor": 1.0,
        }
        del text["architectures"]
        if model.experts:
            text |= {"num_experts": model.experts, "shared_expert_intermediate_size": model.shared_inner}
        return {
            "architectures": [moe_class if model.experts else dense_class],
            "model_type": model_type,
            "dtype": dtype,
            "tie_word_embeddings": False,
            "text_config": text,
            "vision_config": {"deepstack_visual_indexes": []},
        }

    def read_config(self, config: PublishedConfig) -> dict[str, Any]:
        if config.values.get("layer_types"):
            mixers = config.per_layer("layer_types", _LAYER_TYPES)
        else:
            interval = config.count("full_attention_interval", default=4)
            mixers = ["linear" if (index + 1) % interval else "attention" for index in range(config.depth())]
        state_size = config.count("linear_key_head_dim", default=128)
        if state_size != config.count("linear_value_head_dim", default=128):
            raise CannotBuild("linear attention whose key and value heads differ in size")
        ffn = "moe" if config.values.get("num_experts") else "dense"
        kinds = {str(layer.mixer): layer for layer in self.layer_kinds if layer.ffn == ffn}
        return {
            "layers": [kinds[mixer] for mixer in mixers],
            "head_size": config.count("head_dim", default=256),
            "output_gate": bool(config.values.get("attn_output_gate", True)),
            "shared_inner": config.count("shared_expert_intermediate_size", default=0, least=0),
            "state_heads": config.count("linear_num_value_heads", default=32),
            "state_key_heads": config.count("linear_num_key_heads", default=16),
            "state_size": state_size,
        }


FAMILY = Qwen35(
    name="qwen3_5",
    complexity=30,
    architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
    other_model_types=("qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    sglang=InSglang(
        "sglang.srt.models.qwen3_5", vision_tower="sglang.srt.models.qwen3_vl.Qwen3VLMoeVisionModel"
    ),
    layer_kinds=(MOE, DENSE, Layer("linear", "moe"), Layer("linear", "dense")),
    layer_prefix="model.language_model.layers",
    embedding="model.language_model.embed_tokens",
    shared_expert="shared_expert",
    dp_attention=True,
    output_gate=True,
)
