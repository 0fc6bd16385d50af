"""Qwen3: a dense decoder whose queries and keys pass through a norm."""

from .family import DENSE, Family, InSglang

FAMILY = Family(
    name="qwen3",
    architectures=("Qwen3ForCausalLM",),
    sglang=InSglang("sglang.srt.models.qwen3"),
    layer_kinds=(DENSE,),
    whole_forward=True,
    head_norms=True,
    loads_8_bits=True,
)
