"""The reference, and the adapter files that go with it, agree with transformers and PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from lora_conformance.cases import activations, adapter_files, noise
from lora_conformance.cases.types import Adapter, Batch, Layout, Model, Override, Request, Server, ServingCase
from lora_conformance.models.family import DENSE, MOE
from lora_conformance.models.registry import site_named, sites
from lora_conformance.reference import expected, trainer
from lora_conformance.reference.results import Reference
from lora_conformance.reference.rounding import Bounded

LLAMA = Model(hidden=32, heads=4, kv_heads=2, inner=24)
QWEN = Model("qwen3_moe", (MOE,), hidden=24, heads=2, experts=4, top_k=2, expert_inner=16)
DEEPSEEK = Model("deepseek_v3", (DENSE,), hidden=24, heads=2)
EXPERTS = ("experts.gate_proj", "experts.up_proj", "experts.down_proj")


def case_of(model, **adapter):
    targets = tuple(part.target for site in sites(model) if not site.experts for part in site.parts)
    adapters = (Adapter(**{"rank": 4, "alpha": 6.0, "targets": targets} | adapter),)
    server = Server(dtype="float32", max_rank=8)
    return ServingCase("logprobs", model, Layout(), server, adapters, (Batch((Request(0, 5),)),), "real")


def loaded_by_peft(case, folder, **settings):
    base = trainer.build(case.model)
    trainer.load(base, case, activations.BASE)
    config = adapter_files.adapter_config(case.model, case.adapters[0]) | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    tensors = {
        key: torch.from_numpy(value).contiguous()
        for key, value in adapter_files.adapter_tensors(case, 0).items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    return peft.PeftModel.from_pretrained(base, folder).double().requires_grad_(False)


@pytest.mark.parametrize(
    "case",
    [
        case_of(LLAMA),
        case_of(DEEPSEEK),
        case_of(LLAMA, rslora=True),
        case_of(LLAMA, alpha_pattern=(Override("v_proj", 20),), rank_pattern=(Override("up_proj", 2),)),
    ],
    ids=["llama", "latent attention", "rslora", "patterns"],
)
def test_every_dense_site_gives_what_peft_gives(case, tmp_path):
    model = loaded_by_peft(case, tmp_path).base_model.model
    for site in sites(case.model):
        inputs = (
            activations.token_ids(case, 0)
            if site.name == "embed_tokens"
            else activations.site_input(case, 0, site)
        )
        modules = [model.get_submodule(f"{site.parent}.{part.name}".lstrip(".")) for part in site.parts]
        theirs = np.hstack([module(torch.from_numpy(inputs)).numpy() for module in modules])
        ours = Reference(case).dense(0, site)
        np.testing.assert_allclose(ours.value, theirs, rtol=1e-9, atol=1e-12)
        assert np.abs(ours.value - ours.base).max() > 0.01


def test_the_moe_layer_gives_what_peft_gives_over_transformers_experts(tmp_path):
    case = case_of(QWEN, targets=EXPERTS, expert_format="peft")
    experts = loaded_by_peft(case, tmp_path).base_model.model.model.layers[0].mlp.experts
    site = site_named(case.model, 0, "experts.gate_up_proj")
    routing = activations.routing(case, 0, 0)
    theirs = experts(
        *map(torch.from_numpy, (activations.site_input(case, 0, site), routing.experts, routing.weights))
    )
    ours = Reference(case).experts(0, site)
    np.testing.assert_allclose(ours.value, theirs.numpy(), rtol=1e-9, atol=1e-12)
    assert np.abs(ours.value - ours.base).max() > 0.01


@pytest.mark.parametrize("shared_outer", [False, True])
def test_the_moe_layer_gives_what_transformers_gives_with_merged_weights(shared_outer):
    case = case_of(QWEN, targets=EXPERTS, expert_format="packed", shared_outer=shared_outer)
    model = trainer.build(case.model).requires_grad_(False)
    trainer.load(model, case, 0)
    site, routing = site_named(case.model, 0, "experts.gate_up_proj"), activations.routing(case, 0, 0)
    arguments = map(
        torch.from_numpy, (activations.site_input(case, 0, site), routing.experts, routing.weights)
    )
    np.testing.assert_allclose(
        Reference(case).experts(0, site).value, model.model.layers[0].mlp.experts(*arguments), rtol=1e-9
    )


def test_the_trainers_logprobs_are_those_of_peft_without_merging(tmp_path):
    case = case_of(LLAMA)
    ids, scored = (
        torch.from_numpy(draw(case, 0)) for draw in (activations.token_ids, activations.scored_ids)
    )
    theirs = loaded_by_peft(case, tmp_path)(ids[None]).logits[0].log_softmax(-1)[torch.arange(5), scored]
    (prompt,) = trainer.Trainer(case).prompts(0)
    np.testing.assert_allclose(prompt.logprobs, theirs, atol=1e-5)
    assert prompt.shows_an_effect()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_bound_holds_for_torch_and_is_not_slack(dtype):
    x, weight = (noise.dense(0, name, (64, 15), "real", dtype) for name in "xw")
    bounded = Bounded.given(x).through(weight).rounded(noise.SIGNIFICAND_BITS[dtype], 1, 15)
    got = (
        (torch.from_numpy(x).float() @ torch.from_numpy(weight).float().T)
        .to(getattr(torch, dtype))
        .double()
        .numpy()
    )
    assert 0.2 < (np.abs(got - bounded.value) / bounded.error).max() <= 1


def test_the_exact_tier_has_no_tolerance_even_through_a_whole_moe_layer():
    case = replace(
        case_of(QWEN, targets=EXPERTS, alpha=4.0), check="layers", tier="exact", server=Server(max_rank=8)
    )
    result = Reference(case).experts(0, site_named(case.model, 0, "experts.gate_up_proj"))
    assert not result.bound.any()
    assert (result.value != result.base).any()


@pytest.mark.parametrize(("tp", "height"), [(4, 2560), (8, 1536)])
def test_a_rank_of_qwen3_5_holds_its_query_rows_and_whole_kv_heads(pinned_case, tp, height):
    case = pinned_case(f"kv-replication-qwen3.5-tp{tp}")
    site = site_named(case.model, 1, "qkv_proj")
    held = [expected.stacked_rows(case, site, rank)[0] for rank in range(tp)]
    assert {len(rows) for rows in held} == {height}
    assert set(np.concatenate(held)) == set(range(site.rows))
