"""Which adapters a server holds as a history goes on, and so which steps may come next."""

from collections.abc import Iterator, Sequence

from .types import Adapter, Batch, Load, Request, ServingCase, Step, Unload, Update

_OF_TENSORS_ONLY = ("payload-count", "replicas")
_OF_FILES_ONLY = ("missing-file", "added-tokens", "pins-last-slot")


class History:
    def __init__(self, slots: int, adapters: Sequence[Adapter]) -> None:
        self.slots, self.adapters = slots, adapters
        # Each loaded adapter, with the adapter whose name it goes by.
        self.names = {index: index for index, adapter in enumerate(adapters) if adapter.at_startup}

    @property
    def loaded(self) -> list[int]:
        return sorted(self.names)

    @property
    def pinned(self) -> set[int]:
        return {index for index in self.names if self.adapters[index].pinned}

    @property
    def has_one_slot_left(self) -> bool:
        return len(self.pinned) == self.slots - 1

    def can_load(self, index: int, name_of: int | None = None) -> bool:
        if index >= len(self.adapters) or index in self.names:
            return False
        name_is_free = (index if name_of is None else name_of) not in self.names.values()
        # SGLang keeps one slot for the base model and the adapters that are not pinned.
        return name_is_free and len(self.pinned) + self.adapters[index].pinned < self.slots

    def fits(self, requests: Sequence[Request]) -> bool:
        return len({request.adapter for request in requests} | self.pinned) <= self.slots

    def apply(self, step: Step) -> None:
        if isinstance(step, Load) and not step.flaw:
            self.names[step.adapter] = step.adapter if step.name_of is None else step.name_of
        elif isinstance(step, Unload):
            del self.names[step.adapter]

    def rules(self, case: ServingCase) -> Iterator[tuple[object, str]]:
        yield len(self.pinned) < self.slots, "pinned adapters must leave a slot free"
        stale_weights = any(isinstance(step, Update) for step in case.steps)
        for step in case.steps:
            if isinstance(step, Batch):
                asked = {request.adapter for request in step.requests} - {None}
                yield asked <= self.names.keys(), "a request asks for an adapter that is not loaded"
                yield self.fits(step.requests) or case.server.bare, "a batch needs more slots than there are"
                yield not stale_weights, "batches come after the first weight update"
            elif isinstance(step, Load):
                yield self.can_load(step.adapter, step.name_of), "a load repeats a name, or pins too many"
                from_disk = self.adapters[step.adapter].source in ("safetensors", "bin")
                unfit = _OF_TENSORS_ONLY if from_disk else _OF_FILES_ONLY
                yield step.flaw not in unfit, "that flaw does not fit the adapter's source"
                yield (
                    step.flaw != "pins-last-slot" or self.has_one_slot_left,
                    "that load would leave a slot free",
                )
                yield step.flaw != "replicas" or case.layout.dp == 1, "replicas come without DP attention"
            elif isinstance(step, Unload):
                yield step.adapter in self.names, "an unload names an adapter that is not loaded"
            else:
                stale_weights = False
            self.apply(step)
