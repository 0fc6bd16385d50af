"""Plain causal attention, in place of an attention backend and its KV cache."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from ..bridge.features import find_module, need, replace_everywhere
from .usage import note

# The lengths of this rank's requests. Each starts at position 0; rows past them are padding.
request_lengths: list[int] = []


def _attend(
    layer: Any, query: Any, key: Any, value: Any, *_: Any, q_rope: Any = None, k_rope: Any = None, **__: Any
) -> Any:
    note("attention")
    rows, heads, kv_heads = query.shape[0], layer.tp_q_head_num, layer.tp_k_head_num
    queries, keys = query.reshape(rows, heads, -1), key.reshape(rows, kv_heads, -1)
    if q_rope is not None:
        queries = torch.cat([queries, q_rope.reshape(rows, heads, -1)], dim=-1)
    if k_rope is not None:
        keys = torch.cat([keys, k_rope.reshape(rows, kv_heads, -1)], dim=-1)
    values = value.reshape(rows, kv_heads, -1)
    # A backend leaves the rows of padding unwritten.
    output = query.new_full((rows, heads, values.shape[-1]), torch.nan)
    start = 0
    for length in request_lengths:
        span = slice(start, start + length)
        q, k, v = (tensor[span].transpose(0, 1).double() for tensor in (queries, keys, values))
        attended = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=layer.scaling, enable_gqa=True
        )
        output[span] = attended.transpose(0, 1)
        start += length
    return output.reshape(rows, -1)


class _Sink:
    """Takes any call. Attention here reads nothing back from the KV cache."""

    def __getattr__(self, _name: str) -> "_Sink":
        return self

    def __call__(self, *_: Any, **__: Any) -> "_Sink":
        return self


CACHE = _Sink()


def choose_latent_form(model: Any, home: str, absorb_prefill: bool) -> None:
    """An attention backend decides whether latent attention expands its keys, or absorbs kv_b_proj."""
    for module in model.modules():
        if hasattr(module, "dispatch_attn_forward_method"):
            forms = need("AttnForwardMethod", home)
            module.dispatch_attn_forward_method = lambda batch, forms=forms: (
                forms.MHA if batch.forward_mode.is_extend() and not absorb_prefill else forms.MLA
            )


def install(undo: ExitStack) -> None:
    from sglang.srt.layers.radix_attention import RadixAttention

    def forward(layer: Any, query: Any, key: Any, *args: Any, positions: Any = None, **kwargs: Any) -> Any:
        # Newer releases leave the rotary embedding to the attention layer.
        if positions is not None:
            query, key = layer.rotary_emb(positions, query, key)
        return _attend(layer, query, key, *args, **kwargs)

    undo.enter_context(mock.patch.object(RadixAttention, "forward", forward))
    contexts = find_module("sglang.srt.model_executor.forward_context")
    getters = [getattr(contexts, name, None) for name in ("get_kv_layers", "get_token_to_kv_pool")]
    sinks = {getter: _Sink() for getter in getters if getter}
    replace_everywhere(sinks)
    undo.callback(replace_everywhere, {sink: getter for getter, sink in sinks.items()})
