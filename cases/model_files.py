"""A case's base weights, as Hugging Face would publish them."""

import numpy as np

from ..models.registry import family_of, sites
from ..models.sites import Site
from . import noise
from .noise import Floats
from .types import EngineCase, Model, ServingCase
from .weights import base_weight, bias


def _site_tensors(case: ServingCase, site: Site) -> dict[str, Floats]:
    matrices = [base_weight(case, site, part) for part in site.parts]
    tensors = family_of(case.model).saved_weights(case.model, site, matrices)
    for part in site.parts:
        if (values := bias(case, site, part)) is not None:
            tensors[f"{site.path_of(part)}.bias"] = values
    return tensors


def _shapes_of_norms_and_routers(model: Model) -> dict[str, tuple[int, ...]]:
    family, shapes = family_of(model), dict[str, tuple[int, ...]]()
    for index, layer in enumerate(model.layers):
        prefix = f"{family.layer_prefix}.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"{prefix}.{name}.weight"] = (model.hidden,)
        for name, width in family.attention_norms(model).items():
            shapes[f"{prefix}.{family.attention}.{name}.weight"] = (width,)
        if layer.ffn == "moe":
            shapes[f"{prefix}.{family.ffn}.gate.weight"] = (model.experts, model.hidden)
    return shapes | {"model.norm.weight": (model.hidden,)}


def norms_and_routers(case: ServingCase) -> dict[str, Floats]:
    tensors = {}
    for name, shape in _shapes_of_norms_and_routers(case.model).items():
        values = noise.dense(case.base_seed, name, shape, "real", case.server.dtype)
        tensors[name] = np.abs(values) if "norm" in name else values / 4
        # An engine loads from a file, and would leave a tensor that the file lacks uninitialized.
        is_biased = name.endswith(".gate.weight") and family_of(case.model).router == "sigmoid"
        if is_biased and isinstance(case, EngineCase):
            tensors[name.replace(".weight", ".e_score_correction_bias")] = np.zeros(shape[:1])
    return tensors


def checkpoint(case: ServingCase) -> dict[str, Floats]:
    """Every site's weights, and for a whole forward pass the norms and routers too. All else is zero."""
    tensors = {name: value for site in sites(case.model) for name, value in _site_tensors(case, site).items()}
    return tensors | case.kind.further_weights(case)
