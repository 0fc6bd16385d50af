"""Tells LoRA's code from the rest of SGLang by its names."""

import re

# Latent attention has a q_lora and a kv_lora, which are no adapters.
_LORA = re.compile(
    r"(?<![a-z])(?<!\bq_)(?<!_q_)(?<!kv_)(?<!\bo_)lora|(?<![A-Z])(?<!KV_)(?<!Q_)LORA|LoRA|Lora"
)


def names_lora(text: str) -> bool:
    return bool(_LORA.search(text))


def is_lora_module(name: str) -> bool:
    """Takes a module's name, or its path within the package. Some releases keep two kernels among the others."""
    return names_lora(name) or "virtual_experts" in name or "chunked_sgmv" in name
