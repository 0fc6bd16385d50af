"""One rank of a server: a real model behind a real LoRAManager."""

from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from ....cases import activations, folders, server_flags
from ....cases.adapter_files import adapter_name
from ....cases.events import name_index
from ....cases.limits import has_a_far_expert
from ....cases.observations import PoolState
from ....cases.types import Batch, Load, ServingCase, Update
from ....models.registry import family_of
from ...bridge import files, models, runtime
from ...bridge.features import Absent, SetUpError, call
from ...bridge.runtime import RankContext
from ...stand_ins import attention, cpu, scheduler, tiles
from . import batches, pool, updates
from .modules import ModuleFinder


def _require_its_device(case: ServingCase, device: str) -> None:
    if device == "cuda" and case.server.slots_before:
        raise Absent("a pool this large is mapped lazily, which takes a CPU", is_environment=True)
    if device == "cpu" and (case.server.tokens_before or has_a_far_expert(case)):
        raise Absent("a batch or a slot this large needs --device cuda", is_environment=True)
    if device == "cpu" and case.live and case.model.packing == "marlin":
        raise Absent("Marlin's kernels need --device cuda", is_environment=True)


class ServerRank:
    def __init__(self, case: ServingCase, context: RankContext, folder: Path) -> None:
        self.case, self.context, self.folder = case, context, folder
        runtime.require_backend(case.server.backend)
        _require_its_device(case, context.device)
        tiles.use_those_of(case.server.tiles_of)
        self.config = models.load_config(case.model, case.server.dtype)
        self.arguments = runtime.enter(case, context, self.config)
        untouched = case.kind.allocates_only
        with cpu.lazy_memory(wanted=untouched):
            self.model = models.construct(case, self.config, "cpu" if untouched else context.device)
        if case.live:
            outdated = any(isinstance(step, Update) for step in case.steps)
            models.load_weights(replace(case, seed=case.seed ^ 1) if outdated else case, self.model)
        if case.model.packing != "none":
            updates.post_process(self.model, context.device)
        attention.choose_latent_form(
            self.model, family_of(case.model).sglang.module, case.server.absorb_prefill
        )
        self.references: dict[int, Any] = {}
        # The adapter behind every id ever used: a reload gets a new one.
        self._owners: dict[str, int] = {}
        with cpu.lazy_memory(wanted=untouched or case.server.slots_before > 0):
            self.manager = self._start_manager()
        self.modules = ModuleFinder(self.model)
        self.runner = scheduler.model_runner(self.config, self.arguments, self.manager, context.device)
        if not untouched:
            pool.reserve_slots(self.manager.memory_pool, case.server.slots_before)
            pool.poison_free_slots(self.manager.memory_pool)

    def _reference(self, load: Load) -> Any:
        from sglang.srt.lora.lora_registry import LoRARef

        serial = f"{adapter_name(load.adapter)}-{len(self._owners)}"
        # As a trainer does, each load of a name writes to the same folder.
        path = self.folder / f"rank{self.context.rank}-{adapter_name(name_index(load))}"
        files.write(folders.of_adapter(self.case, load.adapter, load.flaw), path)
        pinned = self.case.adapters[load.adapter].pinned or load.flaw == "pins-last-slot"
        reference = LoRARef(
            lora_id=serial, lora_name=adapter_name(name_index(load)), lora_path=str(path), pinned=pinned
        )
        return self.register(load.adapter, reference)

    def register(self, index: int, reference: Any) -> Any:
        self.references[index], self._owners[reference.lora_id] = reference, index
        return reference

    def _start_manager(self) -> Any:
        from sglang.srt.configs.load_config import LoadConfig
        from sglang.srt.lora.lora_manager import LoRAManager

        case, server = self.case, self.case.server
        at_startup = [index for index, adapter in enumerate(case.adapters) if adapter.at_startup]
        manager = call(
            LoRAManager,
            base_model=self.model,
            base_hf_config=self.config,
            max_loras_per_batch=server.all_slots,
            max_device_loras=server.all_slots,
            load_config=LoadConfig(),
            dtype=files.torch_dtype(server.dtype),
            server_args=self.arguments,
            lora_backend=server.backend,
            tp_size=case.layout.tp,
            tp_rank=self.context.rank,
            max_lora_rank=None if server.targets == "inferred" else server.max_rank,
            target_modules=server_flags.target_modules(case),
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

    def begin(
        self,
        batch: Batch,
        ids: torch.Tensor | None = None,
        scored: torch.Tensor | None = None,
        in_graph: bool = False,
    ) -> Any:
        """Returns this rank's ForwardBatch, with LoRA prepared for it."""
        dp_rank, dp = self.context.dp_rank, self.case.layout.dp
        requests = batch.on_rank(dp_rank)
        if ids is None:
            ids = torch.zeros(sum(request.tokens for request in requests), dtype=torch.int64)
        lora_ids = [self.lora_id(request.adapter) for request in requests]
        scheduled = scheduler.schedule_batch(batch, dp_rank, dp, lora_ids, ids.to(self.context.device))
        vars(scheduled).update(extend_input_logprob_token_ids=scored)
        if dp > 1:
            vars(scheduled).update(can_run_decode_cuda_graph=in_graph)
        forward_batch = batches.construct(self.runner, scheduled)
        if dp > 1:
            batches.pad_for_dp(self.runner, forward_batch)
        return forward_batch

    def own_rows(self, batch: Batch) -> list[int]:
        requests = activations.row_requests(batch)
        return [row for row, request in enumerate(requests) if request.dp_rank == self.context.dp_rank]

    def state(self, **notes: Any) -> PoolState:
        index_of, manager, buffers = self._owners, self.manager, self.manager.memory_pool
        tables = [set(manager.configs), set(manager.loras), set(manager.lora_refs)]
        holders = {slot: uid for uid, slot in buffers.uid_to_buffer_id.items()}
        listed = {
            slot: uid
            for slot, uid in enumerate(buffers.buffer_id_to_uid)
            if uid is None or isinstance(uid, str)
        }
        return PoolState(
            mentioned=frozenset(index_of[uid] for uid in set.union(*tables) if uid in index_of),
            loaded=frozenset(index_of[uid] for uid in set.intersection(*tables) if uid in index_of),
            slots={index_of[uid]: slot for uid, slot in buffers.uid_to_buffer_id.items() if uid in index_of},
            disputed_slots=tuple(sorted({slot for slot, _ in holders.items() ^ listed.items()})),
            free_slots=len(pool.free_slots(buffers)),
            pinned=getattr(manager, "num_pinned_loras", None),
            **notes,
        )
