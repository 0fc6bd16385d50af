"""The places in a model where an adapter can act."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from .families import FAMILIES
from .types import Adapter, Layer, Model, ServingCase


@dataclass(frozen=True)
class Part:
    """One matrix of the checkpoint. SGLang stacks the parts of a site into one layer."""

    # What an adapter's `targets` call it, such as "q_proj" or "experts.up_proj".
    target: str
    rows: int
    # Rows come in this many heads, which are replicated and never cut. None for plain rows.
    heads: int | None = None

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]


@dataclass(frozen=True)
class Site:
    # SGLang's name for the layer, such as "qkv_proj" or "experts.down_proj".
    name: str
    layer: int | None
    # The checkpoint path of the module that holds the parts.
    parent: str
    parts: tuple[Part, ...]
    inputs: int
    split: Literal["outputs", "inputs", "none"]
    # The ranks that share the layer.
    group: Literal["attention", "tensor", "moe"]
    experts: int = 0

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_sink(self) -> bool:
        """Inkling's shared experts: a bank of experts that every rank holds a slice of, whatever the EP."""
        return bool(self.experts) and self.group == "tensor"

    @property
    def comes_whole(self) -> bool:
        """SGLang knows its parts only together, and only by the layer's own name."""
        return self.module in ("in_proj", "in_proj_qkvz", "qkvr")

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


def _attention(model: Model, layer: int, parent: str) -> list[Site]:
    query = Part("q_proj", model.heads * model.head_size * (1 + model.output_gate))
    key, value = (
        Part(name, model.kv_heads * model.head_size, model.kv_heads) for name in ("k_proj", "v_proj")
    )
    output = (Part("o_proj", model.hidden),)
    return [
        Site("qkv_proj", layer, parent, (query, key, value), model.hidden, "outputs", "attention"),
        Site("o_proj", layer, parent, output, model.heads * model.head_size, "inputs", "attention"),
    ]


def _inkling_attention(model: Model, layer: int, parent: str) -> list[Site]:
    """A fourth part, of `rope_size` rows a head, stands for relative positions."""
    plain, output = _attention(model, layer, parent)
    named = (
        replace(part, target=name)
        for part, name in zip(plain.parts, ("wq_du", "wk_dv", "wv_dv"), strict=True)
    )
    return [
        replace(plain, name="qkvr", parts=(*named, Part("wr_du", model.heads * model.rope_size))),
        replace(output, name="wo_ud", parts=(Part("wo_ud", model.hidden),)),
    ]


def _latent_attention(model: Model, layer: int, parent: str) -> list[Site]:
    latents = (
        Part("q_a_proj", model.q_latent),
        Part("kv_a_proj_with_mqa", model.kv_latent + model.rope_size),
    )
    query = (Part("q_b_proj", model.heads * (model.head_size + model.rope_size)),)
    key_value = (Part("kv_b_proj", model.heads * 2 * model.head_size),)
    return [
        Site("fused_qkv_a_proj_with_mqa", layer, parent, latents, model.hidden, "none", "attention"),
        Site("q_b_proj", layer, parent, query, model.q_latent, "outputs", "attention"),
        Site("kv_b_proj", layer, parent, key_value, model.kv_latent, "outputs", "attention"),
        _attention(model, layer, parent)[1],
    ]


def _recurrent(model: Model, layer: int, parent: str, mixer: str) -> list[Site]:
    keys, values = model.state_key_heads * model.state_size, model.state_heads * model.state_size
    inputs: tuple[Part, ...]
    if mixer == "linear":
        name = "in_proj_qkvz"
        widths = {"q": keys, "k": keys, "v": values, "z": values}
        inputs = tuple(Part(f"in_proj_{letter}", rows) for letter, rows in widths.items())
    else:
        name, inputs = "in_proj", (Part("mamba.gate_proj", values), Part("mamba.x_proj", values))
    return [
        Site(name, layer, parent, inputs, model.hidden, "outputs", "attention"),
        Site("out_proj", layer, parent, (Part("out_proj", model.hidden),), values, "inputs", "attention"),
    ]


def _feed_forward(model: Model, layer: int, parent: str, scope: str, inner: int) -> list[Site]:
    gated = FAMILIES[model.family].gated
    experts = model.experts if scope == "experts." else 0
    group: Literal["moe", "tensor"] = "moe" if experts else "tensor"
    names = ("gate_proj", "up_proj") if gated else ("up_proj",)
    first = "gate_up_proj" if gated or experts else "up_proj"
    widening = tuple(Part(scope + name, inner) for name in names)
    narrowing = (Part(scope + "down_proj", model.hidden),)
    return [
        Site(scope + first, layer, parent, widening, model.hidden, "outputs", group, experts),
        Site(scope + "down_proj", layer, parent, narrowing, inner, "inputs", group, experts),
    ]


def _layer_sites(model: Model, index: int, layer: Layer) -> list[Site]:
    family = FAMILIES[model.family]
    prefix = f"{family.layer_prefix}.{index}"
    mixer, ffn = f"{prefix}.{family.attention}", f"{prefix}.{family.ffn}"
    found: list[Site] = []
    if model.family == "inkling":
        found += _inkling_attention(model, index, mixer)
    elif layer.mixer == "attention":
        found += (_latent_attention if family.latent_attention else _attention)(model, index, mixer)
    elif layer.mixer != "none":
        found += _recurrent(
            model, index, f"{prefix}.linear_attn" if layer.mixer == "linear" else mixer, layer.mixer
        )
    if layer.ffn == "dense":
        found += _feed_forward(model, index, ffn, "", model.inner)
    elif layer.ffn == "moe":
        found += _feed_forward(model, index, f"{ffn}.experts", "experts.", model.expert_inner)
        shared = f"{ffn}.{family.shared_expert}"
        if model.shared_inner and model.family == "inkling":
            each = _feed_forward(model, index, shared, "shared.", model.expert_inner)
            found += [replace(site, experts=model.shared_inner // model.expert_inner) for site in each]
        elif model.shared_inner:
            found += _feed_forward(model, index, shared, "shared.", model.shared_inner)
    return found


@lru_cache(maxsize=64)
def sites(model: Model) -> tuple[Site, ...]:
    """Every site of the model, in the order that a forward pass meets them."""
    parent, _, embedding = FAMILIES[model.family].embedding.rpartition(".")
    table = (Part(embedding, model.hidden),)
    return (
        Site("embed_tokens", None, parent, table, model.vocab, "none", "tensor"),
        *(site for index, layer in enumerate(model.layers) for site in _layer_sites(model, index, layer)),
        Site("lm_head", None, "", (Part("lm_head", model.vocab),), model.hidden, "outputs", "tensor"),
    )


def site_named(model: Model, layer: int | None, name: str) -> Site:
    return next(site for site in sites(model) if site.layer == layer and site.name == name)


def adapts(adapter: Adapter, site: Site, part: Part) -> bool:
    in_layer = site.layer is None or not adapter.layers or site.layer in adapter.layers
    return in_layer and part.target in adapter.targets


def targeted_sites(case: ServingCase) -> tuple[Site, ...]:
    """The sites that some adapter names, in every layer: one that it skips must stay as it was."""
    targets = {target for adapter in case.adapters for target in adapter.targets}
    return tuple(site for site in sites(case.model) if any(part.target in targets for part in site.parts))


def observed_sites(case: ServingCase) -> tuple[Site, ...]:
    """Where the `layers` check looks. The experts' first site stands for the whole MoE layer."""
    targeted = targeted_sites(case)
    # triton_v2 runs the experts itself, even where no adapter targets them.
    reached = sites(case.model) if case.server.backend == "triton_v2" else targeted
    moe_layers = {site.layer for site in reached if site.experts}
    found = [
        site
        for site in sites(case.model)
        if (site.split == "outputs" and site.layer in moe_layers if site.experts else site in targeted)
    ]
    if case.layout.dp > 1:
        # These run outside the decoder layers, or are absorbed into attention. Logprobs cover them.
        found = [site for site in found if site.layer is not None and site.name != "kv_b_proj"]
    return tuple(found)
