"""The valid cases that the pinned release declines, or that a later one might rightly decline."""

from ..models.registry import family_of
from .facts import OF_ADAPTERS, facts
from .sites import targeted_sites
from .types import ArchitectureCase, Case, ServingCase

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


def oddities(case: Case) -> set[str]:
    """Each reason that a release might have to decline the case."""
    if isinstance(case, ArchitectureCase):
        return {"any architecture"}
    if not isinstance(case, ServingCase):
        return set()
    holding, server, layout, family = facts(case), case.server, case.layout, family_of(case.model)
    on_experts = any(site.experts for site in targeted_sites(case))
    further = {
        "unserved target": any(f"target={target}" in holding for target in family.unserved_targets),
        # Such a bank takes adapters only if both of its sides are targets.
        "half of a bank": family.shared_expert_bank and "half-of-the-experts-named" in holding,
        "targets as a string": any(a.target_spelling in ("regex", "all-linear") for a in case.adapters),
        "late load with unlisted targets": server.targets != "listed" and "loaded-late" in holding,
        "dp beside attention tp": layout.dp > 1 and layout.dp != layout.tp,
        "dp on another backend": layout.dp > 1 and server.backend != "triton",
        "dp without pinning": layout.dp > 1 and any(a.at_startup and not a.pinned for a in case.adapters),
        "triton_v2 without the experts": server.backend == "triton_v2"
        and case.model.experts
        and not on_experts,
        "torch_native in a graph": server.backend == "torch_native" and "graph" in holding,
        "torch_native with pruned logits": server.backend == "torch_native" and "pruned-logits" in holding,
        "virtual experts in float32": {"virtual-experts", "dtype=float32"} <= holding,
    }
    odd_facts = holding & (OF_ADAPTERS.keys() - _ORDINARY | _ODD_SERVERS)
    return {
        *odd_facts,
        *(name for name, applies in further.items() if applies),
        *case.kind.reasons_to_refuse(case),
    }


def may_be_refused(case: Case) -> bool:
    return bool(oddities(case))
