"""The places in a model where an adapter can act, and the kinds of layer that several families share."""

from dataclasses import dataclass
from typing import Literal

from ..cases.types import Model

# The size of a Mamba layer's state. No adapter depends on it.
MAMBA_STATE = 8


@dataclass(frozen=True)
class Part:
    """One matrix of the checkpoint. A server stacks the parts of a site into one layer."""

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
    # Such as "qkv_proj" or "experts.down_proj". Signatures print it, so it never changes.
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
    # An adapter may save the parts as one matrix with a single A, under the site's own name.
    fusable: bool = False
    # The parts can only be adapted together, and are targeted by the site's own name.
    comes_whole: bool = False
    # The layer has further rows after its parts, which no adapter reaches.
    open_ended: bool = False

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_sink(self) -> bool:
        """A bank of shared experts, of which every rank holds a slice, whatever the EP."""
        return bool(self.experts) and self.group == "tensor"

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def goes_by(self, name: str) -> bool:
        """The routed experts' two sites also share one name, that of the whole MoE layer."""
        return name in (self.name, self.name.partition(".")[0])

    def path_of(self, part: Part) -> str:
        """The module's path in the checkpoint."""
        return f"{self.parent}.{part.name}".lstrip(".")


def padded_vocab(model: Model) -> int:
    return -(-model.vocab // 64) * 64


def vocabulary(model: Model, embedding: str) -> tuple[Site, Site]:
    parent, _, name = embedding.rpartition(".")
    table, head = (Part(name, model.hidden),), (Part("lm_head", model.vocab),)
    return (
        Site("embed_tokens", None, parent, table, model.vocab, "none", "tensor"),
        # Its further rows are the vocabulary's padding.
        Site("lm_head", None, "", head, model.hidden, "outputs", "tensor", open_ended=True),
    )


def output_projection(model: Model, layer: int, parent: str, name: str, inputs: int) -> Site:
    return Site(name, layer, parent, (Part(name, model.hidden),), inputs, "inputs", "attention")


def attention(model: Model, layer: int, parent: str) -> list[Site]:
    width, kv_width = model.heads * model.head_size, model.kv_heads * model.head_size
    parts = (
        Part("q_proj", 2 * width if model.output_gate else width),
        Part("k_proj", kv_width, model.kv_heads),
        Part("v_proj", kv_width, model.kv_heads),
    )
    return [
        Site("qkv_proj", layer, parent, parts, model.hidden, "outputs", "attention", fusable=True),
        output_projection(model, layer, parent, "o_proj", width),
    ]


def feed_forward(model: Model, layer: int, parent: str, scope: str, inner: int, gated: bool) -> list[Site]:
    """`scope` starts the names: "" for a dense MLP, "experts." or "shared."."""
    experts = model.experts if scope == "experts." else 0
    group: Literal["moe", "tensor"] = "moe" if experts else "tensor"
    names = ("gate_proj", "up_proj") if gated else ("up_proj",)
    first = "gate_up_proj" if gated or experts else "up_proj"
    widening = tuple(Part(scope + name, inner) for name in names)
    narrowing = (Part(scope + "down_proj", model.hidden),)
    return [
        Site(scope + first, layer, parent, widening, model.hidden, "outputs", group, experts, fusable=gated),
        Site(scope + "down_proj", layer, parent, narrowing, inner, "inputs", group, experts),
    ]
