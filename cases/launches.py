"""What an architecture case holds: its config, its flags, its tensors' values and its prompts."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..models.family import Config
from ..models.keys import keys_of
from ..models.published import unquantized
from . import images, noise
from .types import ArchitectureCase, Event, Memory, SavedAdapter, SavedTensor, TimedUpdate

PROMPTS = 3
# Of a prompt's last tokens, this many are scored. So are the two that the engine generates.
SCORED = 2
NEW_TOKENS = 2
CONTEXT = 64
# The flags that an engine on a CPU is given. SGLang only validates the others.
RUNNABLE = re.compile(
    r"(tp|ep|pp|dp|attn_dp|moe_dense_tp)_size|enable_dp_lm_head|dtype|model_impl"
    r"|enable_lora(_overlap_loading)?|lora_(paths|backend|target_modules|use_virtual_experts|strict_loading)"
    r"|max_(lora_rank|lora_chunk_size|device_loras|loras_per_batch|host_loras|loaded_loras)"
    r"|(device_)?lora_eviction_policy|experts_shared_outer_loras|moe_runner_backend"
    r"|(disable|enforce)_shared_experts_fusion|enable_fp32_lm_head|disable_(radix_cache|overlap_schedule)"
    r"|enable_(memory_saver|weights_cpu_backup)"
)
# A start-up is given these too. They say how an adapter's files are read.
OF_LOADING = re.compile(r"load_format|model_loader_extra_config")
# And these, which say how the base model's experts are built.
OF_EXPERTS = ("moe_a2a_backend", "moe_dp_size", "ep_num_redundant_experts")
LAYOUT = ("tp_size", "ep_size", "pp_size", "attn_dp_size", "dp_size")
# These would make SGLang run other code, write to other folders or reach other machines.
_NO_SWITCH = re.compile(
    r"(?<![A-Z])(IP|HOST|PORT|URL|ADDR|ADDRESS|ENDPOINT|DIR|PATH|FILE|FOLDER|PACKAGE|PLUGINS?|PLATFORM|MODULES?"
    r"|MODELSCOPE|RUST|DUMPER)(?![A-Z])"
)
# Cases name their flags as the pinned release does.
OLDER_NAMES = {
    "max_device_loras": "max_loras_per_batch",
    "max_host_loras": "max_loaded_loras",
    "device_lora_eviction_policy": "lora_eviction_policy",
}
# As a flag's value, it stands for the folder of the case's model.
OWN_MODEL = "<model>"
# What SGLang has decided for the card, and a start-up on a CPU takes over.
DECIDED = ("dtype", "moe_runner_backend", "disable_shared_experts_fusion", "ep_size")
_LORA_FLAG = re.compile(r".*lora.*")


class Card(NamedTuple):
    capability: tuple[int, int]
    gigabytes: int


CARDS = {
    "H100": Card((9, 0), 80),
    "H200": Card((9, 0), 141),
    "H800": Card((9, 0), 80),
    "H20": Card((9, 0), 96),
    "B200": Card((10, 0), 180),
    "GB200": Card((10, 0), 186),
    "B300": Card((10, 3), 270),
    "A100": Card((8, 0), 80),
    "A10": Card((8, 6), 24),
    "L4": Card((8, 9), 24),
    "L40S": Card((8, 9), 48),
    "RTX4090": Card((8, 9), 24),
    "RTX5090": Card((12, 0), 32),
}


def is_tested(name: str) -> bool:
    return bool(RUNNABLE.fullmatch(name) or OF_LOADING.fullmatch(name))


def is_switch(name: str, value: str) -> bool:
    """Whether a case may set this variable of the environment. A case file may come from anyone."""
    is_plain = re.fullmatch(r"SGL(ANG)?_[A-Z0-9_]+", name) and re.fullmatch(r"(?!\.)[\w.,+-]{0,40}", value)
    return bool(is_plain) and not _NO_SWITCH.search(name)


@functools.lru_cache(maxsize=32)
def parsed(text: str) -> Config:
    """Parses a model's or an adapter's config. Do not change what it returns."""
    config: Config = json.loads(text)
    return config


def text_of(config: Config) -> Config:
    return config | (config.get("text_config") or {})


def text_config(case: ArchitectureCase) -> Config:
    return text_of(parsed(case.config))


def architecture(case: ArchitectureCase) -> str:
    return str(parsed(case.config)["architectures"][0])


def flag(case: ArchitectureCase, name: str, default: Any = None) -> Any:
    return next((json.loads(value) for key, value in case.flags if key == name), default)


def with_flags(case: ArchitectureCase, **values: Any) -> ArchitectureCase:
    """None takes a flag away."""
    flags = dict(case.flags) | {name: json.dumps(value) for name, value in values.items()}
    return replace(case, flags=tuple((name, value) for name, value in flags.items() if value != "null"))


def ranks(case: ArchitectureCase) -> int:
    """A start-up builds one replica, since they are all alike."""
    replicas = 1 if case.kind.allocates_only else flag(case, "dp_size", 1)
    return int(flag(case, "tp_size", 1) * flag(case, "pp_size", 1) * replicas)


def is_quantized(case: ArchitectureCase) -> bool:
    config = parsed(case.config)
    return bool(case.model_files or flag(case, "quantization")) or config != unquantized(config)


def with_plain_weights(case: ArchitectureCase) -> ArchitectureCase:
    plain = replace(case, config=json.dumps(unquantized(parsed(case.config))), model_files=())
    return with_flags(plain, quantization=None)


def without_lora(case: ArchitectureCase) -> ArchitectureCase:
    kept = tuple((name, value) for name, value in case.flags if not _LORA_FLAG.search(name + value))
    return replace(case, adapters=(), flags=kept)


def _router(seed: int, key: str, shape: tuple[int, ...], picks: int) -> noise.Floats:
    """A router of rank one, so that rounding changes a token's experts only where its logits all cross zero."""
    experts = shape[0]
    weights: noise.Floats = np.zeros(experts)
    if 2 * picks > experts:
        weights += np.arange(experts) - (experts - 1) / 2
    else:
        blocks = np.argsort(noise.bits(seed, f"{key}/blocks", (experts // picks,)), kind="stable")[:2]
        for block, sign in zip(blocks, (1, -1), strict=True):
            weights[block * picks : (block + 1) * picks] = sign * (1 + np.arange(picks) % 4 / 4)
    signs = noise.dense(seed, key, shape[1:], "exact", "bfloat16")
    return np.outer(weights, signs) * 2.0 ** -(shape[1].bit_length() // 2)


def _values(seed: int, tensor: SavedTensor) -> noise.Floats:
    """The values, with an axis in front for the copies. All are exact in bfloat16, so every dtype loads the same."""
    shape = (max(tensor.copies, 1), *tensor.shape)
    if tensor.fill == "constant":
        return np.full(shape, tensor.size)
    if tensor.fill == "router":
        return _router(seed, tensor.key, tensor.shape, int(tensor.size))[None]
    steps = noise.bits(seed, tensor.key, shape) & 31
    return 1 + (steps - 16) / 64 if tensor.fill == "scale" else (steps - 15.5) / 8 * tensor.size


def values_of(seed: int, tensors: Iterable[SavedTensor]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for tensor in tensors:
        yield from zip(keys_of(tensor), _values(seed, tensor).astype(np.float32), strict=True)


def adapter_values(case: ArchitectureCase, index: int) -> dict[str, NDArray[np.float32]]:
    return dict(values_of(case.seed + ((index + 1) << 32), case.adapters[index].tensors))


def strays(adapter: SavedAdapter) -> list[SavedTensor]:
    return [tensor for tensor in adapter.tensors if tensor.fill == "constant"]


def is_empty(tensor: SavedTensor) -> bool:
    return 0 in tensor.shape


def askers(case: ArchitectureCase) -> list[int | None]:
    """Each adapter, and the base model."""
    return [*range(len(case.adapters)), None]


def ordinary_tokens(config: Config) -> list[int]:
    text = text_of(config)
    special = {
        token
        for key, value in text.items()
        if "token" in key
        for token in (value if isinstance(value, list) else [value])
        if isinstance(token, int)
    }
    return [token for token in range(4, text["vocab_size"] * 3 // 4) if token not in special]


def prompts(case: ArchitectureCase, asker: int | None) -> list[list[int]]:
    """The asker's prompts, of ordinary tokens. Their length differs from asker to asker."""
    ordinary = ordinary_tokens(parsed(case.config))
    length = SCORED + 1 + (asker is not None and asker % 2)
    drawn = noise.bits(case.seed, f"prompts/{asker}", (PROMPTS, length)) % len(ordinary)
    image = images.tokens(parsed(case.config)) if case.image else []
    return [[*image, *(ordinary[position] for position in row)] for row in drawn]


def update_calls(case: ArchitectureCase) -> list[Event]:
    """They come before all others. A server that can give its memory to a trainer does so first."""
    sleep = [Memory("release"), Memory("resume")] if flag(case, "enable_memory_saver") else []
    return [*sleep, TimedUpdate()] if case.updated else []


def calls(case: ArchitectureCase) -> list[tuple[int | None, list[int] | None]]:
    """The late loads, and then the requests with their prompts. Each comes with its asker."""
    loads = [(index, None) for index, adapter in enumerate(case.adapters) if adapter.loaded != "at-start-up"]
    rounds = zip(*([(asker, ids) for ids in prompts(case, asker)] for asker in askers(case)), strict=True)
    return [*loads, *(request for requests in rounds for request in requests)]
