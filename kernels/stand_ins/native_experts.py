"""A MoE layer that no adapter targets runs on SGLang's torch path here. This fills that path's gaps."""

import dataclasses
from typing import Any

import torch

from ..bridge.features import need, replace_everywhere
from .usage import note


def _squared_relu_experts(layer: Any, x: torch.Tensor, routes: Any, _config: Any) -> Any:
    experts = routes.topk_ids[:, 0].long()
    inner = torch.einsum("tih,th->ti", layer.w13_weight[experts].float(), x.float()).relu().square()
    return (torch.einsum("thi,ti->th", layer.w2_weight[experts].float(), inner) * routes.topk_weights).to(
        x.dtype
    )


def install() -> None:
    stock = need("moe_forward_native", "sglang.srt.layers.moe.fused_moe_native")

    def forward(layer: Any, x: Any, routes: Any, config: Any) -> Any:
        note("native-experts")
        run = _squared_relu_experts if config.activation == "relu2" else stock
        on_input = config.apply_router_weight_on_input
        config = dataclasses.replace(config, apply_router_weight_on_input=False)

        def routed(ids: Any, weights: Any) -> Any:
            inputs, weights = (
                ((x * weights).to(x.dtype), torch.ones_like(weights)) if on_input else (x, weights)
            )
            return run(layer, inputs, routes._replace(topk_ids=ids, topk_weights=weights), config)

        # The torch path knows no expert -1, so such a route goes to expert 0 with no weight.
        local = routes.topk_ids >= 0
        columns = zip(
            (routes.topk_ids * local).split(1, 1), (routes.topk_weights * local).split(1, 1), strict=True
        )
        return sum(routed(ids, weights) for ids, weights in columns) * (config.routed_scaling_factor or 1)

    replace_everywhere({stock: forward})
