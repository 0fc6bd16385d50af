"""One rank of a server: a real model behind a real LoRAManager."""

from pathlib import Path
from typing import Any

import torch

from ...strategies.cases import activations
from ...strategies.cases.adapter_files import adapter_name, module_names
from ...strategies.cases.observations import PoolState
from ...strategies.cases.types import Batch, Load, ServingCase
from ..stand_ins import cpu, scheduler
from . import adapters, batches, models, pool, runtime
from .probes import Absent, SetUpError, call, find
from .runtime import Seat


def _target_modules(case: ServingCase) -> set[str] | None:
    if case.server.targets == "listed":
        return {name for adapter in case.adapters for name in module_names(case.model, adapter)}
    return {"all"} if case.server.targets == "all" else None


class Server:
    def __init__(self, case: ServingCase, seat: Seat, folder: Path) -> None:
        self.case, self.seat, self.folder = case, seat, folder
        if case.server.backend not in find("LORA_SUPPORTED_BACKENDS", "sglang.srt.lora.backend.lora_registry"):
            raise Absent(f"this release has no {case.server.backend} backend")
        cpu.use_tiles_of(case.server.tiles_of)
        self.config = models.load_config(case.model, case.server.dtype)
        self.arguments = runtime.take_seat(case, seat, self.config)
        self.model = models.construct(case, self.config, seat.device)
        if case.live:
            models.load_weights(case, self.model)
        self.references: dict[int, Any] = {}
        self._folders = 0
        self.manager = self._start_manager()
        self.modules = models.Modules(self.model)
        self.runner = scheduler.model_runner(self.config, self.arguments, self.manager, seat.device)
        pool.poison_free_slots(self.manager.memory_pool)

    def _reference(self, load: Load) -> Any:
        from sglang.srt.lora.lora_registry import LoRARef

        self._folders += 1
        path = self.folder / f"rank{self.seat.rank}-load{self._folders}"
        adapters.write(self.case, load.adapter, path, load.flaw)
        self.references[load.adapter] = LoRARef(
            lora_id=f"{adapter_name(load.adapter)}-{self._folders}",
            lora_name=adapter_name(load.adapter if load.name_of is None else load.name_of),
            lora_path=str(path),
            pinned=self.case.adapters[load.adapter].pinned,
        )
        return self.references[load.adapter]

    def _start_manager(self) -> Any:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.lora.lora_manager import LoRAManager

        case, server = self.case, self.case.server
        at_startup = [index for index, adapter in enumerate(case.adapters) if adapter.at_startup]
        manager = call(
            LoRAManager,
            base_model=self.model,
            base_hf_config=self.config,
            max_loras_per_batch=server.slots,
            max_device_loras=server.slots,
            load_config=LoadConfig(),
            dtype=models.torch_dtype(server.dtype),
            server_args=self.arguments,
            lora_backend=server.backend,
            tp_size=case.layout.tp,
            tp_rank=self.seat.rank,
            max_lora_rank=None if server.targets == "inferred" else server.max_rank,
            target_modules=_target_modules(case),
            lora_paths=[self._reference(Load(index)) for index in at_startup],
        )
        wanted = (server.backend, server.virtual_experts)
        found = (manager.lora_backend.name, getattr(manager, "lora_use_virtual_experts", False))
        if found != wanted:
            raise SetUpError(f"asked for backend and virtual experts {wanted}, got {found}")
        return manager

    def load(self, load: Load) -> Any:
        return self.manager.load_lora_adapter(self._reference(load))

    def unload(self, index: int) -> Any:
        return self.manager.unload_lora_adapter(self.references[index])

    def lora_id(self, index: int | None) -> str | None:
        return None if index is None else str(self.references[index].lora_id)

    def slot_of(self, index: int) -> int:
        return int(self.manager.memory_pool.get_buffer_id(self.lora_id(index)))

    def begin(self, batch: Batch, ids: torch.Tensor | None = None) -> Any:
        """Returns this rank's ForwardBatch, with LoRA prepared for it."""
        dp_rank, dp = self.seat.dp_rank, self.case.layout.dp
        requests = batch.on_rank(dp_rank)
        if ids is None:
            ids = torch.zeros(sum(request.tokens for request in requests), dtype=torch.int64)
        lora_ids = [self.lora_id(request.adapter) for request in requests]
        scheduled = scheduler.schedule_batch(batch, dp_rank, dp, lora_ids, ids.to(self.seat.device))
        forward_batch = batches.construct(self.runner, scheduled)
        if dp > 1:
            batches.pad_for_dp(self.runner, forward_batch)
        return forward_batch

    def own_rows(self, batch: Batch) -> list[int]:
        requests = activations.row_requests(batch)
        return [row for row, request in enumerate(requests) if request.dp_rank == self.seat.dp_rank]

    def state(self, **notes: Any) -> PoolState:
        index_of = {reference.lora_id: index for index, reference in self.references.items()}
        manager, buffers = self.manager, self.manager.memory_pool
        tables = [set(manager.configs), set(manager.loras), set(manager.lora_refs)]
        holders = {slot: uid for uid, slot in buffers.uid_to_buffer_id.items()}
        listed = {slot: uid for slot, uid in enumerate(buffers.buffer_id_to_uid) if uid is None or isinstance(uid, str)}
        return PoolState(
            mentioned=frozenset(index_of[uid] for uid in set.union(*tables) if uid in index_of),
            loaded=frozenset(index_of[uid] for uid in set.intersection(*tables) if uid in index_of),
            slots={index_of[uid]: slot for uid, slot in buffers.uid_to_buffer_id.items() if uid in index_of},
            disputed_slots=tuple(sorted({slot for slot, _ in holders.items() ^ listed.items()})),
            **notes,
        )
