"""What a batch feeds to each site, and where its tokens are routed."""

from dataclasses import dataclass

import numpy as np

from ..models.registry import family_of
from ..models.sites import Site
from . import noise
from .noise import Floats, Ints
from .types import AlignmentCase, Batch, Request, ServingCase

BASE = -1


def batch_at(case: ServingCase, step: int) -> Batch:
    batch = case.steps[step]
    assert isinstance(batch, Batch)
    return batch


def _scored_rows(batch: Batch, request: Request) -> int:
    if batch.mode_on(request.dp_rank) != "prefill":
        return request.tokens
    return max(1, request.tokens) if batch.scores_prompt else 1


def row_requests(batch: Batch, site: Site | None = None) -> list[Request]:
    """The request behind each row that a site sees, DP rank by DP rank. The LM head sees scored rows only."""
    pruned = site is not None and site.name == "lm_head"
    ordered = sorted(batch.requests, key=lambda request: request.dp_rank)
    return [r for r in ordered for _ in range(_scored_rows(batch, r) if pruned else r.tokens)]


def row_adapters(batch: Batch, site: Site | None = None) -> Ints:
    return np.array(
        [BASE if r.adapter is None else r.adapter for r in row_requests(batch, site)], dtype=np.int64
    )


def token_ids(case: ServingCase, step: int) -> Ints:
    ids = noise.bits(case.seed, f"{step}/ids", (batch_at(case, step).tokens,)) % (case.model.vocab + 8)
    # The surplus lands on the table's last row.
    return np.minimum(ids, case.model.vocab - 1)


def one_hot(ids: Ints, vocab: int) -> Floats:
    """Token ids as rows, so that looking a token up is a product like any other."""
    return np.equal(ids[:, None], np.arange(vocab)).astype(np.float64)


def scored_ids(case: ServingCase, step: int) -> Ints:
    """The token whose logprob is taken at each position."""
    return noise.bits(case.seed, f"{step}/scored", (batch_at(case, step).tokens,)) % case.model.vocab


def site_input(case: ServingCase, step: int, site: Site) -> Floats:
    """One row a token. Only the down hook, called on its own, takes a row for each route."""
    rows = len(row_requests(batch_at(case, step), site))
    per_route = case.kind.calls_hooks and site.split == "inputs"
    shape = (rows * routes_per_token(case) if per_route else rows, site.inputs)
    return noise.dense(case.seed, f"{step}/{site.layer}/{site.name}/x", shape, case.tier, case.server.dtype)


def hook_output(case: ServingCase, step: int, site: Site) -> Floats:
    """What the base layer is taken to have written before a MoE hook adds to it: [tokens, routes, rows]."""
    shape = (batch_at(case, step).tokens, routes_per_token(case), site.rows)
    return noise.dense(case.seed, f"{step}/{site.layer}/{site.name}/y", shape, case.tier, case.server.dtype)


@dataclass(frozen=True)
class Absorbed:
    """One half of kv_b_proj's update as a decode applies it, head by head. Tensors are [tokens, heads, width]."""

    inputs: Floats
    # What the base model's product has left in the output.
    before: Floats


def absorbed(case: ServingCase, step: int, site: Site) -> dict[str, Absorbed]:
    """The key half takes a query into the latent space, and the value half takes attention's result out of it."""
    model, tokens = case.model, batch_at(case, step).tokens

    def drawn(name: str, width: int) -> Floats:
        return noise.dense(
            case.seed,
            f"{step}/{site.layer}/{name}",
            (tokens, model.heads, width),
            case.tier,
            case.server.dtype,
        )

    return {
        "absorbed_keys": Absorbed(drawn("keys/x", model.head_size), drawn("keys/y", model.kv_latent)),
        "absorbed_values": Absorbed(drawn("values/x", model.kv_latent), drawn("values/y", model.head_size)),
    }


def routes_per_token(case: ServingCase) -> int:
    return case.model.top_k + case.model.fused_shared_expert


@dataclass(frozen=True)
class Routing:
    experts: Ints
    weights: Floats
    # In the real tier, router logits that select these experts with these weights.
    logits: Floats


def routing(case: ServingCase, step: int, layer: int | None) -> Routing:
    batch, model = batch_at(case, step), case.model
    label = f"{step}/{layer}/routes"
    busy = np.array(batch.busy_experts or range(model.experts))
    order = np.argsort(noise.bits(case.seed, label, (batch.tokens, len(busy))), axis=1, kind="stable")
    experts = busy[order[:, : model.top_k]]
    draws = noise.bits(case.seed, label + "/weights", experts.shape)
    chosen = (draws % 32) / 16.0
    logits = np.full((batch.tokens, model.experts), -4.0)
    np.put_along_axis(logits, experts, chosen, axis=1)
    if case.tier == "exact":
        weights = 1.0 / (1 + (draws & 1))
    else:
        scores = np.exp(chosen) if family_of(model).router == "softmax" else 1 / (1 + np.exp(-chosen))
        weights = scores / scores.sum(axis=1, keepdims=True)
    if batch.remote_routes:
        experts = np.where((draws >> 8) % 3 == 0, -1, experts)
    if model.fused_shared_expert:
        experts = np.column_stack([experts, np.full(batch.tokens, model.experts)])
        weights = np.column_stack([weights, np.ones(batch.tokens)])
    return Routing(experts, weights, logits)


def alignment_routes(case: AlignmentCase) -> Ints:
    tokens = sum(segment.tokens for segment in case.segments)
    experts = np.argsort(noise.bits(case.seed, "routes", (tokens, case.experts)), axis=1, kind="stable")
    experts = experts[:, : case.top_k]
    draws = noise.bits(case.seed, "strays", experts.shape) % 4
    experts = np.where(case.remote_routes & (draws == 0), -1, experts)
    return np.where(case.routes_past_end & (draws == 1), case.experts, experts)
