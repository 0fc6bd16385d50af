"""The matrices of any model, under the names by which SGLang reads an adapter's weights for them."""

from collections.abc import Iterable
from typing import NamedTuple

from .keys import layer_of, module_name

PREFIX = "base_model.model."
# By SGLang's name for a layer, the matrices that it joins in it.
JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"),
}
# Of a state-space layer's in_proj, SGLang adapts these parts alone.
OF_A_MIXER = ("gate_proj", "x_proj")


def site_of(path: str) -> str:
    """An adapter must have all the projections of a site, or none. A layer's routed experts are one site."""
    parent, _, name = path.rpartition(".")
    if parent.endswith(".experts"):
        return parent
    if parent.endswith(".mixer") and name in OF_A_MIXER:
        return f"{parent}.in_proj"
    return f"{parent}.{next((whole for whole, parts in JOINED.items() if name in parts), name)}"


class Projection(NamedTuple):
    # That of routed experts has no expert's number.
    path: str
    inputs: int
    # The path of transformers' matrix, and the rows of it that are this projection's outputs.
    matrix: str
    rows: tuple[range, ...]
    experts: int = 0
    is_table: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def kind(self) -> str:
        """The same in every layer, such as `self_attn.v_proj`."""
        return module_name(self.path)

    @property
    def layer(self) -> int | None:
        found = layer_of(self.path)
        return found.number if found else None

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))

    @property
    def outer_side(self) -> str:
        """Of experts: the side that faces the hidden states, which a shared-outer adapter has only once."""
        return "B" if self.name == "down_proj" else "A"

    @property
    def target(self) -> str:
        """As `target_modules` lists it."""
        if (whole := site_of(self.path).rpartition(".")[2]).startswith("in_proj"):
            return whole
        # SGLang takes the bare name for an MLP's.
        return self.kind if self.kind == "self_attn.gate_proj" else self.name

    def key(self, side: str, expert: int | None = None) -> str:
        if self.is_table:
            return f"{PREFIX}{self.path}.lora_embedding_{side}"
        path = self.path if expert is None else f"{self.path.rpartition('.')[0]}.{expert}.{self.name}"
        return f"{PREFIX}{path}.lora_{side}.weight"

    def shape(self, side: str, rank: int) -> tuple[int, int]:
        return (rank, self.inputs) if side == "A" else (self.outputs, rank)


def whole_sites(paths: Iterable[str], among: Iterable[Projection]) -> list[Projection]:
    sites = set(map(site_of, paths))
    return [projection for projection in among if site_of(projection.path) in sites]
