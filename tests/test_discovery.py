"""Each edge that the strategies must reach is reached, by the very cases that the ci profile draws."""

import functools
from typing import get_args

import ci_cases
import pytest

from lora_conformance.cases.adapter_files import adapter_tensors
from lora_conformance.cases.engine_facts import OF_HISTORIES
from lora_conformance.cases.facts import facts
from lora_conformance.cases.limits import excess
from lora_conformance.cases.types import Abort, Backend, Control, Load, Timing, Unload
from lora_conformance.harness.search.profiles import space_for
from lora_conformance.models.registry import FAMILIES, hf_config
from lora_conformance.strategies import models, space

# How the name of each property below starts.
PROPERTIES = {
    "sizing": "sizing/every_target_module",
    "slicing": "slicing/every_other_layer",
    "attention": "slicing/every_rank_gets_its_query_rows",
    "inkling": "slicing/every_rank_gets_a_slice_of_each",
    "moe": "moe_kernels/virtual_expert",
    "whole moe": "layers/the_whole_moe_layer",
    "tuned plans": "layers/triton_v2_follows_each_cards",
    "untuned plans": "layers/triton_v2_serves_experts_too_wide",
    "fp8 plans": "quantized/triton_v2",
    "bare": "moe_kernels/each_hook",
    "aligners": "moe_kernels/python_aligners",
    "mapping": "mapping/the_triton_kernel",
    "dense": "layers/dense_layers",
    "graphs": "layers/graph_padded",
    "tiled": "layers/long_requests",
    "shrinking": "layers/a_larger_batch",
    "ranks": "ranks/the_moe_layer",
    "dp": "ranks/under_dp_attention",
    "dp graphs": "ranks/so_does_each_token",
    "logprobs": "logprobs/",
    "files": "loading/every_tensor_of_an_expert",
    "dense files": "loading/every_tensor_of_a_dense",
    "vocabulary files": "loading/the_embeddings",
    "tensors": "loading/adapters_sent_as_tensors",
    "histories": "loading/an_output_depends_on_no_history",
    "updates": "updates/any_chunking",
    "engines": "engine/",
    "key orders": "loading/shared_and_numbered",
    "crowds": "crowds/",
    "quantized": "quantized/",
    "quantized updates": "quantized/an_update",
}


@functools.cache
def cases_of(start, seed=0):
    return [case for name, cases in ci_cases.by_property(seed) if name.startswith(start) for case in cases]


def has(*names):
    return lambda case: set(names) <= facts(case)


def requests(case):
    return [request for batch in case.batches for request in batch.requests]


def calls(kind, **fields):
    return lambda case: any(
        isinstance(call, kind) and all(getattr(call, name) == value for name, value in fields.items())
        for call in case.steps
    )


def ranks_in_a_batch(case):
    return max(
        len({case.adapters[r.adapter].rank for r in b.requests if r.adapter is not None})
        for b in case.batches
    )


EDGES = {
    "tp 1": ("sizing", lambda c: c.layout.tp == 1),
    "tp 64": ("sizing", lambda c: c.layout.tp == 64),
    "tp that is no power of two": ("slicing", lambda c: c.layout.tp % 3 == 0),
    "ep with moe-tp": ("slicing", has("ep", "moe-tp")),
    "attention dp": ("slicing", has("dp")),
    "kv heads below tp": ("slicing", has("replicated-kv")),
    "kv heads at tp": ("slicing", lambda c: c.model.kv_heads == c.layout.tp > 1),
    "kv heads above tp": ("slicing", lambda c: c.model.kv_heads > c.layout.tp > 1),
    "gated attention output": ("slicing", lambda c: c.model.output_gate and c.model.kv_heads < c.layout.tp),
    **{f"{name} sliced": ("attention", has(f"family={name}")) for name in FAMILIES},
    **{f"{name} run": ("dense", has(f"family={name}")) for name in models.RUNNING_FAMILIES},
    "eight live ranks": ("ranks", lambda c: c.layout.tp == 8),
    "live ep": ("ranks", has("ep")),
    "shared-outer": ("moe", has("shared-outer")),
    "packed experts": ("moe", lambda c: c.adapters[0].expert_format == "packed"),
    "numbered experts": ("moe", lambda c: c.adapters[0].expert_format == "numbered"),
    "non-gated experts": ("moe", has("family=nemotron_h")),
    "interleaved experts": ("moe", has("family=gpt_oss")),
    "idle experts": ("moe", lambda c: any(0 < len(b.busy_experts) < c.model.experts for b in c.batches)),
    "non-local routes": ("moe", has("remote-routes")),
    "fused shared expert": ("moe", has("fused-shared-expert")),
    "over 1,024 virtual experts": ("moe", lambda c: c.model.experts * c.server.slots > 1024),
    "mixed ranks in a batch": ("moe", lambda c: ranks_in_a_batch(c) > 1),
    "rank below the maximum": ("moe", has("below-max-rank")),
    "odd maximum rank": ("moe", has("odd-max-rank")),
    "base-model requests": ("moe", lambda c: any(r.adapter is None for r in requests(c))),
    "the last slot": ("moe", lambda c: len({r.adapter for r in requests(c)}) == c.server.slots),
    "scale other than one": ("moe", lambda c: c.adapters[0].alpha != c.adapters[0].rank),
    "real tier": ("moe", lambda c: c.tier == "real"),
    "exact tier": ("moe", lambda c: c.tier == "exact"),
    "decode": ("dense", lambda c: any(b.mode == "decode" for b in c.batches)),
    "verify": ("dense", has("verify")),
    "empty segment": ("dense", has("empty-request")),
    **{name: ("dense", has(f"dtype={name}")) for name in ("float16", "bfloat16", "float32")},
    **{name: ("dense", has(f"backend={name}")) for name in ("triton", "csgmv", "torch_native")},
    **{
        f"chunk {n}": ("dense", lambda c, n=n: c.server.backend == "csgmv" and c.server.chunk == n)
        for n in (16, 32, 64, 128)
    },
    "width on a tile's edge": ("dense", lambda c: c.model.hidden in (64, 128, 256, 512)),
    "width past a tile's edge": ("dense", lambda c: c.model.hidden in (72, 136, 264, 520)),
    "width for split-K": ("moe", lambda c: c.model.hidden >= 512),
    "tokens past a tile's edge": ("dense", lambda c: any(r.tokens in (17, 33, 65, 129) for r in requests(c))),
    "tokens short of a tile's edge": (
        "dense",
        lambda c: any(r.tokens in (15, 31, 63, 127) for r in requests(c)),
    ),
    "padded graph": ("graphs", lambda c: any(b.graph_padding and c.graph_size(b) for b in c.batches)),
    "prefill graph": ("graphs", has("prefill-graph")),
    "graph buffers that shrink": ("graphs", lambda c: c.server.graph_surplus),
    "a verify graph over a full pool": ("shrinking", has("verify", "full-pool")),
    "an idle rank in a graph": ("dp graphs", has("idle-rank", "graph")),
    "a routed scaling factor": ("whole moe", has("routed-scale", "adapted-experts")),
    **{
        f"{plans} with shared-outer {outer}": (
            plans,
            lambda c, outer=outer: c.adapters[0].shared_outer == outer,
        )
        for plans in ("tuned plans", "untuned plans", "fp8 plans")
        for outer in (False, True)
    },
    "a rank past the last tuned one": ("tuned plans", lambda c: c.server.max_rank > 32),
    "biases": ("dense", lambda c: c.model.attention_bias),
    "whole dense MLPs": ("sizing", has("whole-dense-mlps")),
    "shared experts as one MLP": ("inkling", lambda c: c.model.shared_inner and c.adapters[0].flat_shared),
    "shared experts under EP": ("inkling", has("shared-expert", "ep")),
    "the shared side as expert 0's": ("files", lambda c: c.adapters[0].outer_as_expert_0),
    "tokens with no slot": (
        "bare",
        lambda c: c.server.slots == len(c.adapters) and any(r.adapter is None for r in requests(c)),
    ),
    **{f"{name} aligner": ("aligners", has(f"path={name}")) for name in ("naive", "torch", "virtual")},
    "long requests at gate and up": (
        "tiled",
        lambda c: "gate_proj" in c.adapters[0].targets and any(r.tokens > 16 for r in requests(c)),
    ),
    "the LM head under dp": ("logprobs", has("dp", "target=lm_head")),
    "foreign positions": ("mapping", has("foreign-tokens")),
    "a shorter batch in a reused buffer": (
        "mapping",
        lambda c: c.buffer and c.steps[0].tokens > c.steps[-1].tokens,
    ),
    "no segments": ("mapping", lambda c: any(not step.segments for step in c.steps)),
    "no tokens": ("mapping", lambda c: any(step.segments and not step.tokens for step in c.steps)),
    "idle rank": ("dp", has("idle-rank")),
    "two adapters on two ranks": (
        "dp",
        lambda c: len({(r.dp_rank, r.adapter) for r in requests(c) if r.adapter is not None}) > 1,
    ),
    "logprobs under dp": ("logprobs", has("dp")),
    "logprobs of latent attention": ("logprobs", has("family=deepseek_v3")),
    "shuffled keys": ("files", lambda c: c.adapters[-1].source == "bin" and c.adapters[-1].key_order > 1),
    **{
        name: ("files", has(name))
        for name in ("peft-experts", "one-sided-experts", "undeclared-shared-outer")
    },
    "shared and numbered keys": ("key orders", has("shared-and-numbered")),
    **{name: ("dense files", has(name)) for name in ("rslora", "some-layers", "loaded-late")},
    "a pattern": ("dense files", lambda c: c.adapters[-1].alpha_pattern or c.adapters[-1].rank_pattern),
    "base weights in an adapter": ("vocabulary files", has("base-copies", "target=lm_head")),
    "an embedding saved as a linear layer": (
        "vocabulary files",
        lambda c: any("embed_tokens.lora_B" in key for key in adapter_tensors(c, len(c.adapters) - 1)),
    ),
    "Inkling's replicated KV heads": (
        "attention",
        lambda c: c.model.family == "inkling" and 1 < c.model.kv_heads < c.layout.tp,
    ),
    "replicated KV heads of no stated size": (
        "attention",
        lambda c: (
            c.model.family == "qwen3_moe"
            and c.model.kv_heads < c.layout.tp
            and "head_dim" not in hf_config(c.model, "float16")
        ),
    ),
    "buckets": ("tensors", lambda c: c.adapters[0].source == "bucket"),
    "an update in chunks": ("updates", has("chunked-update", "family=deepseek_v3")),
    "failed load": ("histories", has("failed-load")),
    "unload": ("histories", has("unload")),
    "reload under a freed name": (
        "histories",
        lambda c: any(isinstance(s, Load) and s.name_of is not None for s in c.steps),
    ),
    "pinning": ("histories", lambda c: any(adapter.pinned for adapter in c.adapters)),
    **{
        f"{policy} eviction": (
            "histories",
            lambda c, p=policy: (
                c.server.eviction == p and len({r.adapter for r in requests(c)}) > c.server.slots
            ),
        )
        for policy in ("lru", "fifo")
    },
    **{
        f"an engine with {fact}": ("engines", has(fact))
        for fact in (
            *sorted(OF_HISTORIES.keys() - {"tokenizer-workers", "long-run-of-one-adapter"}),
            *("tp", "ep", "dp", "wrapped-experts", "sent-as-tensors", "failed-load", "chunked-update"),
            "strict-loading",
        )
    },
    **{
        f"pause-{mode}": ("engines", calls(Control, action=f"pause-{mode}"))
        for mode in ("abort", "retract", "in_place")
    },
    "a load onto a full host whose oldest adapter is pinned": (
        "engines",
        lambda c: (
            c.adapters[0].pinned
            and sum(adapter.at_startup for adapter in c.adapters) == c.engine.host_slots > 0
            and isinstance(c.steps[0], Load)
        ),
    ),
    "512 requests": ("crowds", lambda c: len(requests(c)) == 512),
    "32 adapters in a batch": ("crowds", lambda c: len({r.adapter for r in requests(c)} - {None}) == 32),
    "over 2,048 tokens": ("crowds", lambda c: c.batches[0].tokens > 2048),
    **{
        f"a crowd that decodes on {name}": (
            "crowds",
            lambda c, n=name: (c.server.backend, c.batches[0].mode) == (n, "decode"),
        )
        for name in get_args(Backend)
    },
    **{
        f"{name} weights": ("quantized", has(f"packing={name}"))
        for name in ("fp8", "fp8-tensor", "fp8-channel", "gptq", "int8")
    },
    **{
        f"an update of {name} weights": ("quantized updates", has(f"packing={name}"))
        for name in ("fp8", "gptq")
    },
    "an abort of all requests": ("engines", calls(Abort, back=None)),
    "an unload in the same instant": ("engines", calls(Unload, after=Timing(0))),
}


@pytest.mark.parametrize("edge", EDGES)
def test_an_edge_is_reached_more_than_once(edge):
    name, holds = EDGES[edge]
    assert sum(bool(holds(case)) for case in cases_of(PROPERTIES[name])) >= 2


@pytest.mark.parametrize("name", [name for name, _ in ci_cases.by_property(0)])
def test_a_propertys_cases_are_distinct_and_within_the_limits(name):
    cases = cases_of(name)
    assert len(set(cases)) == len(cases) > 0
    assert {excess(case) for case in cases} == {None}


@pytest.mark.parametrize("seed", range(3))
def test_the_widest_layouts_stay_within_the_limits_at_a_gpus_widths(seed):
    space.use(space_for("gpu", "cuda"))
    try:
        drawn = cases_of.__wrapped__("slicing/", seed)
    finally:
        space.use(space.Space())
    assert {excess(case, "cuda") for case in drawn} == {None}
    assert any(case.layout.tp == 64 and case.model.experts for case in drawn)


def test_the_engine_runs_on_every_backend():
    assert {case.server.backend for case in cases_of(PROPERTIES["engines"])} == set(get_args(Backend))


def test_every_http_history_names_an_adapter_on_the_openai_route():
    for case in cases_of("engine/the_http_server"):
        named = [step.prompts[0].adapter for step in case.steps if getattr(step, "openai", False)]
        assert {0, 1} & set(named)


def test_a_seed_decides_the_cases():
    name = PROPERTIES["dp"]
    assert cases_of.__wrapped__(name) == cases_of(name)
    assert len(set(cases_of(name, seed=1)) & set(cases_of(name))) < 5
