"""A case's model as Hugging Face would publish it: config.json and the checkpoint's tensors."""

from typing import Any

import numpy as np

from . import noise
from .families import FAMILIES, SWIGLU_LIMIT
from .noise import Floats
from .sites import Site, sites
from .types import Dtype, Layer, Model, ServingCase
from .weights import base_weight, bias

MAMBA_STATE = 8


def _qwen3_5(model: Model, common: dict[str, Any]) -> dict[str, Any]:
    suffix = "_moe" if model.experts else ""
    kinds = ["linear_attention" if layer.mixer == "linear" else "full_attention" for layer in model.layers]
    text = common | {
        "model_type": f"qwen3_5{suffix}_text",
        "attn_output_gate": model.output_gate,
        "layer_types": kinds,
        "full_attention_interval": (*kinds, "full_attention").index("full_attention") + 1,
        "linear_num_key_heads": model.state_key_heads,
        "linear_num_value_heads": model.state_heads,
        "linear_key_head_dim": model.state_size,
        "linear_value_head_dim": model.state_size,
        "partial_rotary_factor": 1.0,
    }
    if model.experts:
        text |= {"num_experts": model.experts, "shared_expert_intermediate_size": model.shared_inner}
    return {
        "architectures": [f"Qwen3_5{'Moe' if model.experts else ''}ForConditionalGeneration"],
        "model_type": f"qwen3_5{suffix}",
        "dtype": common["dtype"],
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": {"deepstack_visual_indexes": []},
    }


def _deepseek_v3(model: Model) -> dict[str, Any]:
    return {
        "architectures": ["DeepseekV3ForCausalLM"],
        "num_key_value_heads": model.heads,
        "head_dim": model.rope_size,
        "q_lora_rank": model.q_latent,
        "kv_lora_rank": model.kv_latent,
        "qk_nope_head_dim": model.head_size,
        "qk_rope_head_dim": model.rope_size,
        "v_head_dim": model.head_size,
        "first_k_dense_replace": sum(layer.ffn == "dense" for layer in model.layers),
        "moe_layer_freq": 1,
        "n_shared_experts": model.shared_inner // model.expert_inner,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }


def _nemotron_h(model: Model) -> dict[str, Any]:
    symbols = dict(zip(FAMILIES["nemotron_h"].layer_kinds, "*E-M", strict=True))
    return {
        "architectures": ["NemotronHForCausalLM"],
        "hybrid_override_pattern": "".join(symbols[layer] for layer in model.layers),
        "mlp_hidden_act": "relu2",
        "n_shared_experts": int(model.shared_inner > 0),
        "moe_shared_expert_intermediate_size": model.shared_inner or model.expert_inner,
        "mamba_num_heads": model.state_heads,
        "mamba_head_dim": model.state_size,
        "mamba_n_groups": model.state_key_heads,
        "n_groups": model.state_key_heads,
        "ssm_state_size": MAMBA_STATE,
    }


def hf_config(model: Model, dtype: Dtype) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": model.family,
        "dtype": dtype,
        "vocab_size": model.vocab,
        "hidden_size": model.hidden,
        "intermediate_size": model.inner,
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "hidden_act": "silu",
        "attention_bias": model.attention_bias,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    if model.experts:
        config |= {"num_experts_per_tok": model.top_k, "moe_intermediate_size": model.expert_inner}
        config["norm_topk_prob"] = True
    if model.family == "qwen3_moe" and model.hidden == model.heads * model.head_size:
        # As in the configs of older models, which leave it to be worked out.
        del config["head_dim"]
    if FAMILIES[model.family].router == "sigmoid":
        config |= {
            "n_routed_experts": model.experts or 1,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
        }
    match model.family:
        case "qwen3_5":
            return _qwen3_5(model, config)
        case "deepseek_v3":
            return config | _deepseek_v3(model)
        case "nemotron_h":
            return config | _nemotron_h(model)
        case "inkling":
            text = config | {
                "model_type": "inkling_model",
                "d_rel": model.rope_size,
                "dense_mlp_idx": len(model.layers),
            }
            if model.experts:
                text |= {
                    "dense_mlp_idx": 0,
                    "intermediate_size": text.pop("moe_intermediate_size"),
                    "n_routed_experts": model.experts,
                    "n_shared_experts": model.shared_inner // model.expert_inner,
                    "shared_expert_sink": bool(model.shared_inner),
                }
            outer = {"model_type": "inkling_mm_model", "dtype": dtype, "text_config": text}
            return outer | {"architectures": ["InklingForConditionalGeneration"]}
        case "qwen3_moe":
            return config | {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": model.experts}
        case "gpt_oss":
            del config["moe_intermediate_size"]
            return config | {
                "architectures": ["GptOssForCausalLM"],
                "num_local_experts": model.experts,
                "intermediate_size": model.expert_inner,
                "swiglu_limit": SWIGLU_LIMIT,
                "layer_types": ["full_attention"] * len(model.layers),
            }
    return config | {"architectures": ["LlamaForCausalLM"]}


def _site_tensors(case: ServingCase, site: Site) -> dict[str, Floats]:
    model = case.model
    parts = {f"{site.parent}.{part.name}".lstrip("."): base_weight(case, site, part) for part in site.parts}
    matrices = list(parts.values())
    if site.name == "embed_tokens":
        return {f"{path}.weight": matrix.T for path, matrix in parts.items()}
    if site.name == "in_proj_qkvz":
        stacked = np.concatenate(matrices[:3])
        return {f"{site.parent}.in_proj_qkv.weight": stacked, f"{site.parent}.in_proj_z.weight": matrices[3]}
    if site.name == "in_proj":
        unadapted = np.zeros((2 * model.state_key_heads * MAMBA_STATE + model.state_heads, model.hidden))
        return {f"{site.parent}.in_proj.weight": np.concatenate([*matrices, unadapted])}
    if not site.experts:
        biases = {
            f"{path}.bias": bias(case, site, part) for path, part in zip(parts, site.parts, strict=True)
        }
        weights = {f"{path}.weight": matrix for path, matrix in parts.items()}
        return weights | {key: values for key, values in biases.items() if values is not None}
    if FAMILIES[model.family].interleaved:
        fused = np.stack(matrices, axis=2).reshape(site.experts, site.rows, site.inputs)
        return {f"{site.parent}.{site.module}": fused.transpose(0, 2, 1)}
    return {
        f"{site.parent}.{expert}.{part.name}.weight": matrix[expert]
        for part, matrix in zip(site.parts, matrices, strict=True)
        for expert in range(site.experts)
    }


def _layer_extras(model: Model, layer: Layer) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (model.hidden,),
        "post_attention_layernorm.weight": (model.hidden,),
    }
    if model.family == "qwen3_moe":
        shapes |= {f"self_attn.{name}_norm.weight": (model.head_size,) for name in "qk"}
    if model.family == "deepseek_v3":
        shapes["self_attn.q_a_layernorm.weight"] = (model.q_latent,)
        shapes["self_attn.kv_a_layernorm.weight"] = (model.kv_latent,)
    if layer.ffn == "moe":
        shapes["mlp.gate.weight"] = (model.experts, model.hidden)
    return shapes


def checkpoint(case: ServingCase) -> dict[str, Floats]:
    """Every site's weights, and for a whole forward pass the norms and routers too. All else is zero."""
    tensors = {name: value for site in sites(case.model) for name, value in _site_tensors(case, site).items()}
    if case.check == "logprobs":
        shapes = {
            f"model.layers.{index}.{name}": shape
            for index, layer in enumerate(case.model.layers)
            for name, shape in _layer_extras(case.model, layer).items()
        }
        for name, shape in (shapes | {"model.norm.weight": (case.model.hidden,)}).items():
            values = noise.dense(case.seed, name, shape, "real", case.server.dtype)
            tensors[name] = np.abs(values) if "norm" in name else values / 4
    return tensors
