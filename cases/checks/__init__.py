"""What each kind of check asks of a case: what is valid, what is too large, and which tensors it has."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

C = TypeVar("C")


class Size(NamedTuple):
    what: str
    amount: int
    limit: int


class CheckKind(ABC, Generic[C]):
    # As a case names it.
    name: str
    # SGLang's engine runs, in processes of its own.
    starts_engine = False
    # It runs in no worker, but on a server that someone else has started.
    needs_a_server = False
    # Nothing is written, so a model can have its true size.
    allocates_only = False

    @abstractmethod
    def rules(self, case: C) -> Iterator[tuple[object, str]]:
        """Whether each rule holds, and what to say if it does not. A rule may rely on the ones before it."""

    @abstractmethod
    def sizes(self, case: C, device: str) -> Iterator[Size]:
        """What makes a valid case cost time or memory."""

    @abstractmethod
    def facts(self, case: C, adapter: int | None) -> set[str]:
        """The facts that hold of the case, apart from its check's name."""

    @abstractmethod
    def possible_facts(self) -> set[str]:
        """All that `facts` may ever give."""

    @abstractmethod
    def describe(self, case: C) -> Iterator[str]:
        """The case in plain terms, line by line."""


@functools.cache
def kinds() -> dict[str, CheckKind[Any]]:
    # Imported on first use, since the kinds build on the modules that ask for them.
    from . import architectures, functions, server, serving

    return {
        kind.name: kind for module in (functions, serving, architectures, server) for kind in module.KINDS
    }
