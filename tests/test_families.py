"""Each described family agrees with transformers, which loads our checkpoint with an adapter merged in."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

from lora_conformance.cases import activations
from lora_conformance.cases.types import Adapter, Batch, Layout, Model, Request, Server, ServingCase
from lora_conformance.cases.validity import problem
from lora_conformance.harness.deployments import model_config
from lora_conformance.models.registry import FAMILIES, families_that, family_of, hf_config, site_named, sites
from lora_conformance.reference import formulas
from lora_conformance.reference.results import Reference

# Matrices that transformers has and no site covers. docs/coverage.md lists them.
WITHOUT_A_SITE = re.compile(r"\.(gate|router|shared_expert_gate|conv1d|in_proj_[ab])\.weight$|_bias$")


def models_of(name):
    """Between them they have every kind of layer, and no two of their widths are equal."""
    family = FAMILIES[name]
    plain = Model(name, hidden=24, heads=4, kv_heads=2, inner=40, q_latent=56, kv_latent=48, state_heads=3)
    for moe in (False, True):
        for stack in family.stacks(moe, deep=True):
            model = replace(plain, layers=(*family.optional_layers, *stack), output_gate=family.output_gate)
            if any(layer.ffn == "moe" for layer in stack):
                model = replace(model, experts=4, top_k=2, shared_inner=32 if family.shared_expert else 0)
            yield model


MODELS = list(
    dict.fromkeys(
        model for name in families_that(lambda family: not family.pool_only) for model in models_of(name)
    )
)
each_model = pytest.mark.parametrize(
    "model", MODELS, ids=lambda model: f"{model.family}-{model.experts}-experts"
)


def case_of(model):
    targets = tuple(dict.fromkeys(part.target for site in sites(model) for part in site.parts))
    server, steps = Server(dtype="float32", max_rank=4), (Batch((Request(0, 9),), scores_prompt=True),)
    case = ServingCase("layers", model, Layout(), server, (Adapter(4, 6.0, targets),), steps, "real")
    assert problem(case) is None
    return case


def saved(case, site):
    matrices = [formulas.merged(case, 0, site, part) for part in site.parts]
    return family_of(case.model).saved_weights(case.model, site, matrices)


def loaded_by_transformers(case, folder):
    """The model, and what its loader missed or did not expect."""
    tensors = {name: values for site in sites(case.model) for name, values in saved(case, site).items()}
    save_file(
        {name: torch.tensor(values).contiguous() for name, values in tensors.items()},
        folder / "model.safetensors",
    )
    config = hf_config(case.model, "float32")
    (folder / "config.json").write_text(json.dumps(config.get("text_config", config)))
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, output_loading_info=True, **eager
    )
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("_proj_bias"):
            parameter.zero_()
    return model, loading


def module_at(model, path):
    """transformers has its own name for the decoder."""
    return model.get_submodule(re.sub(r"^(backbone|model\.language_model)\.", "model.", path))


@each_model
def test_the_sites_cover_every_matrix_that_transformers_has(model, tmp_path):
    theirs, loading = loaded_by_transformers(case_of(model), tmp_path)
    matrices = {name for name, parameter in theirs.named_parameters() if parameter.dim() > 1}
    assert [name for name in matrices & set(loading["missing_keys"]) if not WITHOUT_A_SITE.search(name)] == []
    assert not loading["unexpected_keys"]


@each_model
def test_every_site_gives_what_transformers_module_gives(model, tmp_path):
    case = case_of(model)
    theirs, _ = loaded_by_transformers(case, tmp_path)
    for site in sites(model):
        is_table = site.name == "embed_tokens"
        x = torch.from_numpy(
            activations.token_ids(case, 0) if is_table else activations.site_input(case, 0, site)
        )
        if not site.experts:
            ours = Reference(case).dense(0, site)
            modules = [module_at(theirs, name.removesuffix(".weight")) for name in saved(case, site)]
            got = np.hstack([module(x) for module in modules])
            got = got[:, : site.rows] if site.open_ended else got
        elif site.split == "outputs":
            ours, routing = Reference(case).experts(0, site), activations.routing(case, 0, site.layer)
            got = module_at(theirs, site.parent)(
                x, *map(torch.from_numpy, (routing.experts, routing.weights))
            )
        else:
            continue
        np.testing.assert_allclose(ours.value, got, rtol=1e-9, atol=1e-9, err_msg=site.name)
        assert np.abs(ours.value - ours.base).max() > 0.01


@pytest.mark.parametrize(
    "model", [m for m in MODELS if {"linear", "mamba"} & {layer.mixer for layer in m.layers}]
)
def test_a_recurrent_layers_parts_are_as_wide_as_transformers_splits_them(model, tmp_path):
    theirs, _ = loaded_by_transformers(case_of(model), tmp_path)
    (site,) = (site for site in sites(model) if site.comes_whole)
    mixer = module_at(theirs, site.parent)
    if model.layers[site.layer].mixer == "linear":
        widths = [mixer.key_dim, mixer.key_dim, mixer.value_dim, mixer.value_dim]
    else:
        widths = [mixer.intermediate_size, mixer.intermediate_size]
    assert [part.rows for part in site.parts] == widths


@pytest.mark.parametrize("model", [m for m in MODELS if family_of(m).latent_attention and not m.experts])
def test_absorbed_attention_gives_what_transformers_gives_by_expanding_keys_and_values(model, tmp_path):
    case, site = case_of(model), site_named(model, 0, "kv_b_proj")
    attention, seen = module_at(loaded_by_transformers(case, tmp_path)[0], site.parent), {}
    for name in ("q_b_proj", "kv_b_proj", "o_proj"):
        attention.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: seen.update({name: (inputs[0].numpy(), output.numpy())})
        )
    x = torch.from_numpy(activations.site_input(case, 0, site_named(model, 0, "fused_qkv_a_proj_with_mqa")))
    # With a cosine and a sine of zero, the rotated part of a query adds nothing to a score.
    no_rotation = (torch.zeros(1, len(x), model.rope_size, dtype=x.dtype),) * 2
    # Small scores keep every weight away from 0 and 1.
    attention.scaling = 1 / 256
    _, (weights,) = attention(x[None], no_rotation, None)
    queries = seen["q_b_proj"][1].reshape(len(x), model.heads, -1)[..., : model.head_size]
    latents, weight = seen["kv_b_proj"][0].reshape(len(x), -1), formulas.merged(case, 0, site, site.parts[0])

    scores = formulas.absorbed(weight, "absorbed_keys", queries).swapaxes(0, 1) @ latents.T
    np.testing.assert_allclose(torch.from_numpy(scores * attention.scaling).softmax(-1), weights, rtol=1e-4)
    values = formulas.absorbed(weight, "absorbed_values", (weights.numpy() @ latents).swapaxes(0, 1))
    np.testing.assert_allclose(values.reshape(len(x), -1), seen["o_proj"][0][0], rtol=1e-9, atol=1e-9)


@each_model
def test_check_reads_a_config_back_as_the_same_sites(model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(hf_config(model, "bfloat16")))
    assert sites(model_config.read(str(tmp_path)).model) == sites(model)
