"""The valid cases that the pinned release declines, or that a later one might rightly decline."""

from ..models.registry import family_of
from .facts import OF_ADAPTERS, facts
from .sites import targeted_sites
from .types import Case, ServingCase

# Adapters in these forms are ordinary. In any other, a refusal is a right answer.
_ORDINARY = {
    "skips-a-vocabulary-target",
    "below-max-rank",
    "one-a",
    "shared-outer",
    "loaded-late",
    "sent-as-tensors",
    "reordered-keys",
    "some-layers",
    "base-copies",
}
# Open faults need these, and a refusal would be a fix.
_ODD_SERVERS = {"weight-update", "far-slot", "fused-shared-expert", "odd-max-rank"}


def may_be_refused(case: Case) -> bool:
    if not isinstance(case, ServingCase):
        return False
    holding, server, layout = facts(case), case.server, case.layout
    family = family_of(case.model)
    return bool(
        holding & (OF_ADAPTERS.keys() - _ORDINARY | _ODD_SERVERS)
        or any(f"target={target}" in holding for target in family.unserved_targets)
        # Such a bank takes adapters only if both of its sides are targets.
        or (family.shared_expert_bank and "half-of-the-experts-named" in holding)
        or any(adapter.target_spelling in ("regex", "all-linear") for adapter in case.adapters)
        or (server.targets != "listed" and "loaded-late" in holding)
        or (layout.dp > 1 and (layout.dp != layout.tp or server.backend != "triton"))
        or (
            server.backend == "triton_v2"
            and case.model.experts
            and not any(site.experts for site in targeted_sites(case))
        )
        or (server.backend == "torch_native" and holding & {"graph", "pruned-logits"})
        or {"virtual-experts", "dtype=float32"} <= holding
    )
