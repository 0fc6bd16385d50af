"""Calls the wrapper that maps tokens to adapter slots."""

import contextlib
import itertools
from types import SimpleNamespace
from typing import Any

import torch

from ...cases.observations import Observation, Spot
from ...cases.types import MappingCase, MappingStep
from ..bridge.features import Absent, SetUpError, call, find
from ..drivers.tensors import integers
from ..place import Place
from ..stand_ins import cpu


def _call_early_wrapper(
    case: MappingCase, step: MappingStep, starts: Any, slots: Any
) -> dict[str, torch.Tensor]:
    """Before the backend took the mapping over, the MoE runner computed it, with torch alone."""
    wrapper = find("_compute_token_lora_mapping", "sglang.srt.lora.lora_moe_runners")
    if wrapper is None or case.path == "kernel" or case.buffer:
        raise Absent("this release has no such token mapping", "_compute_moe_lora_info")
    hidden = torch.zeros(step.tokens, 1, device=starts.device)
    return {"tokens": wrapper(hidden, SimpleNamespace(seg_indptr=starts, req_to_lora=slots))}


def run(case: MappingCase, place: Place, seen: Observation) -> None:
    wrapper = find("_compute_moe_lora_info", "sglang.srt.lora.backend.base_backend")
    # SGLang picks the path by where the tensors are.
    device = "cpu" if case.path == "fallback" else place.device
    ranks = integers(case.slot_ranks, device)
    buffer = integers([-1] * case.buffer, device) if case.buffer else None
    enabled_buffer = integers([0] * len(case.slot_ranks), device) if case.buffer else None
    for index, step in enumerate(case.steps):
        starts = integers([0, *itertools.accumulate(segment.tokens for segment in step.segments)], device)
        slots = integers([segment.slot for segment in step.segments], device)
        launches = seen.launches
        if wrapper is None:
            results = _call_early_wrapper(case, step, starts, slots)
        else:
            with cpu.as_another_device() if case.path == "fallback" else contextlib.nullcontext():
                arguments = (step.tokens, starts, ranks, slots, enabled_buffer, buffer)
                bucket = case.buffer if index % 2 else None
                enabled, mapping = call(wrapper, *arguments, max_len=step.longest, bucket_len=bucket or None)
            results = {"tokens": mapping, "enabled": enabled}
            if buffer is not None:
                results["tail"] = buffer[step.tokens :]
        if case.path == "kernel" and step.tokens > step.foreign and seen.launches == launches:
            raise SetUpError("the mapping wrapper did not launch its kernel")
        for name, tensor in results.items():
            seen.tensors[Spot(0, index, None, "mapping", name)] = tensor.cpu().numpy().copy()
