"""What a launch command's flags mean for a case."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import msgspec

from ...cases.inputs import BadInput
from ...cases.observations import ParsedFlags
from ...cases.types import Backend, Dtype, Layout, Server
from ..errors import CannotTest

_DTYPES: dict[str, Dtype] = {
    "half": "float16",
    "float": "float32",
    **{name: name for name in get_args(Dtype)},
}
_USED = re.compile(
    r"(tp|ep|attn_dp)_size|enable_dp_attention|dtype|enable_lora|lora_(backend|target_modules|use_virtual_experts|strict_loading)"
    r"|max_(lora_rank|lora_chunk_size|device_loras|loras_per_batch)|(device_)?lora_eviction_policy"
    r"|disable_(decode_)?cuda_graph|cuda_graph_backend_decode|speculative_algorithm|disable_shared_experts_fusion"
)
# These change how LoRA's layers are sharded or run, in ways that no case can express.
_UNTESTED = re.compile(
    r"(pp|d?cp|attn_cp|moe_dp|moe_dense_tp|shared_experts_tp)_size|.*dwdp_size|moe_(a2a|runner)_backend|quantization"
    r"|enable_(dp_lm_head|eplb|lora_overlap_loading|two_batch_overlap|torch_compile|\w+_attn_tp|attn_tp_\w+)"
    r"|ep_num_redundant_experts|init_expert_location|enforce_shared_experts_fusion|experts_shared_outer_loras"
    r"|json_model_override_args|model_impl|lora_paths"
)
# Further slots change nothing but the time that the interpreter takes.
_MOST_SLOTS = 8


@dataclass(frozen=True)
class Launch:
    layout: Layout
    # Its targets and maximum rank are filled in for each adapter.
    server: Server
    max_rank: int | None
    targets: tuple[str, ...]
    graph: bool
    speculates: bool
    used: list[str]
    untested: list[str]
    ignored: list[str]


def without_program(words: Sequence[str]) -> list[str]:
    """People paste the whole command, from `python -m sglang.launch_server` or `sglang serve MODEL` on."""
    first = next((position for position, word in enumerate(words) if word.startswith("--")), len(words))
    named = any("sglang" in word for word in words[:first])
    return [word for word in words[first if named else 0 :] if word.strip() not in ("", "\\")]


def _built(kind: Any, **fields: Any) -> Any:
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"a server flag has a value that SGLang cannot run with: {error}") from None


def read(flags: ParsedFlags, dtype: Dtype, release: str) -> Launch:
    if flags.error:
        raise BadInput(f"{release} does not accept these flags: {flags.error[:400]}")
    if missing := {"tp_size", "ep_size", "lora_backend", "max_lora_rank"} - flags.values.keys():
        raise CannotTest(f"{release} has no {min(missing)} among its flags, so the suite cannot read them")
    value = flags.values.get
    backend = value("lora_backend")
    if backend not in get_args(Backend):
        raise CannotTest(
            f"the suite cannot run --lora-backend {backend}; it runs {', '.join(get_args(Backend))}"
        )
    legacy_dp = value("dp_size") if value("enable_dp_attention") else None
    layout = _built(Layout, tp=value("tp_size"), ep=value("ep_size"), dp=legacy_dp or value("attn_dp_size"))
    server = _built(
        Server,
        dtype=_DTYPES.get(value("dtype", ""), dtype),
        backend=backend,
        chunk=value("max_lora_chunk_size"),
        virtual_experts=value("lora_use_virtual_experts"),
        max_rank=value("max_lora_rank"),
        slots=min(value("max_device_loras", value("max_loras_per_batch", _MOST_SLOTS)), _MOST_SLOTS),
        eviction=value("device_lora_eviction_policy") or value("lora_eviction_policy"),
        declare_shared_outer=value("experts_shared_outer_loras"),
        strict_loading=value("lora_strict_loading"),
    )
    modelled = {
        "dp_size": legacy_dp,
        "experts_shared_outer_loras": value("experts_shared_outer_loras"),
        "moe_runner_backend": value("moe_runner_backend")
        in (("lora_triton",) if backend == "triton_v2" else ("auto", "triton")),
    }
    used = [name for name in flags.given if _USED.fullmatch(name) or modelled.get(name)]
    untested = [name for name in flags.given if name not in used and _UNTESTED.fullmatch(name)]
    ignored = [name for name in flags.given if name not in used + untested]
    no_graph = (
        value("disable_cuda_graph")
        or value("disable_decode_cuda_graph")
        or value("cuda_graph_backend_decode") == "disabled"
    )
    return Launch(
        layout,
        server,
        value("max_lora_rank"),
        tuple(value("lora_target_modules") or ()),
        not no_graph,
        bool(value("speculative_algorithm")),
        *([flags.given[name] for name in names] for names in (used, untested, ignored)),
    )
