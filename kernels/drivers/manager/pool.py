"""Reads SGLang's memory pool."""

import re
from typing import Any

import torch

from ....models.sites import Site

# Finite, because a slot may rightly keep what an evicted adapter left in it. NaN times zero would show.
POISON = 3.0


def buffers(pool: Any, site: Site) -> dict[str, torch.Tensor]:
    """The site's A and B buffers, as far as the pool has them."""
    found = {}
    for side in "AB":
        if site.layer is None:
            kind = "embedding" if site.name == "embed_tokens" else "lm_head"
            tensor = getattr(pool, f"{kind}_{side}_buffer").get(site.name)
        else:
            suffix = "_shared_moe" if site.is_sink else "_moe" if site.experts else ""
            layers = getattr(pool, f"{side}_buffer").get(site.module + suffix)
            tensor = layers[site.layer] if layers else None
        if tensor is not None:
            found[side] = tensor
    return found


def free_slots(pool: Any) -> list[int]:
    return sorted(set(range(len(pool.buffer_id_to_uid))) - set(pool.uid_to_buffer_id.values()))


def reserve_slots(pool: Any, count: int) -> None:
    for slot in free_slots(pool)[:count]:
        uid = f"reserved-{slot}"
        pool.buffer_id_to_uid[slot], pool.uid_to_buffer_id[uid] = uid, slot


def all_buffers(pool: Any, sides: str = "AB") -> list[torch.Tensor]:
    tables = [table for name, table in vars(pool).items() if re.search(f"[{sides}]_buffer$", name)]
    entries = [entry if isinstance(entry, list) else [entry] for table in tables for entry in table.values()]
    return [tensor for entry in entries for tensor in entry if tensor is not None]


def poison_free_slots(pool: Any) -> None:
    """Makes every free slot look as if an adapter of the maximum rank had just been evicted from it."""
    free = free_slots(pool)
    for tensor in all_buffers(pool):
        tensor[free] = POISON


def holds(pool: Any, slot: int, value: float) -> bool:
    return any(bool((tensor[slot] == value).any()) for tensor in all_buffers(pool))


def held_weights(pool: Any, site: Site, slot: int, rank: int) -> dict[str, torch.Tensor]:
    """The live region of one slot, with the parts of A packed one under the other."""
    held = {side: tensor[slot] for side, tensor in buffers(pool, site).items()}
    if held.keys() != {"A", "B"}:
        return {}
    spaced = site.experts or getattr(pool, "max_rank_spaced_layout", False)
    stride = pool.max_lora_rank if spaced else rank
    parts = [held["A"][..., part * stride : part * stride + rank, :] for part in range(len(site.parts))]
    return {"A": torch.cat(parts, dim=-2), "B": held["B"][..., :rank]}
