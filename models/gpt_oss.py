"""GPT-OSS: experts with biases and a clamped activation, whose gate and up rows alternate."""

import numpy as np

from ..cases.noise import Floats
from ..cases.types import Dtype, Model
from .family import MOE, SWIGLU_LIMIT, Config, Family, InSglang
from .sites import Site


class GptOss(Family):
    def saved_weights(self, model: Model, site: Site, matrices: list[Floats]) -> dict[str, Floats]:
        if not site.experts:
            return super().saved_weights(model, site, matrices)
        alternating = np.stack(matrices, axis=2).reshape(site.experts, site.rows, site.inputs)
        return {f"{site.parent}.{site.module}": alternating.transpose(0, 2, 1)}

    def hf_config(self, model: Model, dtype: Dtype) -> Config:
        config = super().hf_config(model, dtype)
        del config["moe_intermediate_size"]
        return config | {
            "intermediate_size": model.expert_inner,
            "num_local_experts": model.experts,
            "swiglu_limit": SWIGLU_LIMIT,
            "layer_types": ["full_attention"] * len(model.layers),
        }


FAMILY = GptOss(
    name="gpt_oss",
    complexity=60,
    architectures=("GptOssForCausalLM",),
    sglang=InSglang("sglang.srt.models.gpt_oss"),
    layer_kinds=(MOE,),
    activation="clamped-swiglu",
    interleaved=True,
    expert_biases=True,
    dp_attention=True,
    loads_under_ep=False,
)
