"""The table of published model shapes, and small twins of them."""

import math
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..models.registry import family_of
from .inputs import BadInput, read_toml
from .types import Layout, Model
from .validity import layout_problem

BUILT_IN = Path(__file__).with_name("shapes.toml")


def load(path: Path = BUILT_IN) -> dict[str, Model]:
    shapes = {}
    for name, table in read_toml(path, "table of shapes").items():
        try:
            shapes[name] = msgspec.convert(table, Model)
        except msgspec.ValidationError as error:
            raise BadInput(f"{path}: {name}: {error}") from None
        if reason := layout_problem(shapes[name], Layout()):
            raise BadInput(f"{path}: {name}: {reason}")
    if not shapes:
        raise BadInput(f"{path} lists no shape")
    return shapes


def twin(model: Model, layout: Layout) -> Model:
    """The same counts and kinds of layer, at the smallest widths that the layout allows."""
    expert_inner = 8 * layout.moe_tp
    shared_inner = math.lcm(expert_inner, 8 * layout.tp) if model.shared_inner else 0
    return replace(
        model,
        hidden=math.lcm(16, model.heads) if family_of(model).heads_divide_hidden else 16,
        head_size=8,
        inner=8 * layout.tp,
        expert_inner=expert_inner,
        shared_inner=shared_inner,
        vocab=math.lcm(64, layout.tp),
        q_latent=16,
        kv_latent=16,
        rope_size=8,
        state_size=8,
    )
