"""Which of a model's sites a case adapts, and where it looks."""

from ..models.registry import sites
from ..models.sites import Part, Site
from .types import Adapter, ServingCase, Update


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
    if case.model.packing != "none" and any(isinstance(step, Update) for step in case.steps):
        # The update must also reach the quantized layers that no adapter is on.
        # On a CPU, SGLang's own experts go wrong where each token has only one.
        in_decoder = (site for site in sites(case.model) if site.layer is not None)
        targeted += tuple(site for site in in_decoder if not site.experts or case.model.top_k > 1)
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
