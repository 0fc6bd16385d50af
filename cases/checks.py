"""What a case asks of its kind of check. Each kind answers in a file of its own, in `harness/checks/`."""

import functools
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, Literal, NamedTuple, TypeVar

C = TypeVar("C")
_HOME = "lora_conformance.harness.checks"


class Size(NamedTuple):
    what: str
    amount: int
    limit: int


class CheckKind(ABC, Generic[C]):
    # As a case names it. Its two files have this name too, with underscores for hyphens.
    name: str

    # All ranks run at once and talk to each other, over loaded base weights.
    live = False
    # SGLang's engine runs, in processes of its own.
    starts_engine = False
    # SGLang and transformers may disagree on the base model, which then says nothing about either.
    may_lack_a_base_model = False
    # Only the pool is looked at, so no step is taken.
    pool_only = False
    # Nothing is written, so a model can have its true size.
    allocates_only = False
    # Layers or hooks are fed inputs of the case's own, in the exact tier or the real one.
    feeds_sites = False
    # The MoE hooks are called on their own, without the base layer.
    calls_hooks = False
    # The model's whole forward pass runs, from token ids to logprobs.
    whole_model = False
    # The experts' base weights are packed.
    packs_weights = False
    # sparse: sums stay exact. distinct: every entry tells where it came from. unit-rows: depth does not overflow.
    weights: Literal["sparse", "distinct", "unit-rows"] = "sparse"

    @property
    def chains_experts(self) -> bool:
        """Whether a fed input goes through both of an expert's matrices, and the activation between."""
        return self.feeds_sites and not self.calls_hooks

    @abstractmethod
    def rules(self, case: C) -> Iterator[tuple[object, str]]:
        """Whether each rule holds, and what to say if it does not. A rule may rely on the ones before it."""

    @abstractmethod
    def sizes(self, case: C, device: str) -> Iterator[Size]:
        """What makes a valid case cost time or memory."""

    @abstractmethod
    def facts(self, case: C, adapter: int | None) -> set[str]:
        """Those that hold of the case, apart from its check."""

    @abstractmethod
    def possible_facts(self) -> set[str]:
        """All that `facts` may ever give."""

    @abstractmethod
    def describe(self, case: C) -> Iterator[str]:
        """The case in plain terms, line by line."""


@functools.cache
def kinds() -> dict[str, CheckKind[Any]]:
    """Every module there that has a `CHECK`. They are found on first use, since they build on this folder."""
    names = [found.name for found in pkgutil.iter_modules(importlib.import_module(_HOME).__path__)]
    modules = [importlib.import_module(f"{_HOME}.{name}") for name in names]
    return {module.CHECK.name: module.CHECK for module in modules if hasattr(module, "CHECK")}
