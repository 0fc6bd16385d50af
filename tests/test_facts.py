"""A fact that is defined for serving cases and for architecture cases means the same for both."""

import functools
import json

import ci_cases
import pytest
from msgspec.structs import replace

from lora_conformance.cases import deployment, launch_facts, launches
from lora_conformance.cases.facts import OF_ADAPTERS, OF_CASES, facts
from lora_conformance.cases.through_engine import as_history
from lora_conformance.cases.types import (
    Adapter,
    ArchitectureCase,
    Model,
    SavedAdapter,
    SavedTensor,
    ServingCase,
    Stray,
    Update,
)
from lora_conformance.harness import known
from lora_conformance.models.family import MOE
from lora_conformance.models.keys import with_copies
from lora_conformance.models.registry import family_of

DEFINED_TWICE = sorted((OF_CASES.keys() | OF_ADAPTERS.keys()) & launch_facts.possible())


def has_unclear_targets(case):
    """Files do not say what a pattern matches, whose gate_proj a Mamba layer's is, or what PEFT's parameters wrap."""
    return any(
        adapter.target_spelling == "regex"
        or adapter.expert_format == "peft"
        or "mamba.gate_proj" in adapter.targets
        for adapter in case.adapters
    )


# Where an architecture case lacks what a serving case is told.
CANNOT_TELL = {
    "wrapped-experts": has_unclear_targets,
    "half-of-the-experts-named": has_unclear_targets,
    # The hooks take a fused expert that the config does not have.
    "fused-shared-expert": lambda case: not case.model.shared_inner,
    # Only a described family says that its shared experts are a bank.
    "per-expert-in-a-shared-outer-pool": lambda case: family_of(case.model).shared_expert_bank,
}
# No strategy draws these.
RARE = (
    ServingCase(
        "slicing", adapters=(Adapter(targets=("o_proj",), strays=(Stray("lm_head.weight", (64, 16)),)),)
    ),
    ServingCase(
        "moe-kernels",
        Model("deepseek_v3", (MOE,), experts=2, top_k=1, shared_inner=16, fused_shared_expert=True),
        adapters=(Adapter(targets=("experts.down_proj",)),),
    ),
)


def as_saved(case, deployed, index):
    folder, strays = (
        deployed.adapter_folder(index, None),
        {stray.key for stray in case.adapters[index].strays},
    )
    tensors = (
        SavedTensor(key, stored.values.shape, "constant" if key in strays else "noise")
        for key, stored in folder.own_weights.items()
    )
    config = folder.texts["adapter_config.json"].decode()
    return SavedAdapter(config, tuple(with_copies(tensors)), deployed.adapters[index].loaded)


def as_architecture(case):
    """The same config, flags and adapters' files."""
    deployed = deployment.of(as_history(replace(case, steps=())))
    # A family's config counts experts even if no layer has any.
    config = {
        key: value for key, value in deployed.config.items() if case.model.experts or "experts" not in key
    }
    adapters = tuple(as_saved(case, deployed, index) for index in range(len(case.adapters)))
    flags = deployed.flags | {"disable_shared_experts_fusion": not case.model.fused_shared_expert}
    updated = any(isinstance(step, Update) for step in case.steps)
    launched = ArchitectureCase("architecture", json.dumps(config), (), adapters, updated=updated)
    return launches.with_flags(launched, **flags)


def has_files(case):
    """Bare hooks have no model, and true sizes take long to write."""
    return isinstance(case, ServingCase) and not case.server.bare and case.model.hidden <= 128


@functools.cache
def facts_of_both_forms():
    drawn = [case for _, cases in ci_cases.by_property(seed=0, scale=0.5) for case in cases]
    pinned = [case for cases in known.load().pinned.values() for case in cases]
    return {
        case: (facts(case), facts(as_architecture(case)))
        for case in filter(has_files, [*drawn, *pinned, *RARE])
    }


@pytest.mark.parametrize("fact", DEFINED_TWICE)
def test_both_definitions_agree(fact):
    cannot_tell = CANNOT_TELL.get(fact, lambda _: False)
    both = {case: pair for case, pair in facts_of_both_forms().items() if not cannot_tell(case)}
    assert {fact in ours for ours, _ in both.values()} == {True, False}
    assert [case for case, (ours, theirs) in both.items() if (fact in ours) != (fact in theirs)][:1] == []
