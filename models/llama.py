"""Llama: the plain dense decoder."""

from .family import DENSE, Family, InSglang

FAMILY = Family(
    name="llama",
    complexity=10,
    architectures=("LlamaForCausalLM",),
    sglang=InSglang("sglang.srt.models.llama"),
    layer_kinds=(DENSE,),
    whole_forward=True,
    attention_bias=True,
    heads_divide_hidden=True,
)
