"""Cases that call one kind of kernel: the MoE hooks, the token mapping and the aligners."""

from hypothesis import strategies as st
from msgspec.structs import replace

from ..cases.types import (
    Adapter,
    Aligner,
    AlignmentCase,
    Batch,
    Layout,
    MappingCase,
    MappingStep,
    Model,
    Request,
    Segment,
    ServingCase,
)
from ..models.family import MOE
from ..models.registry import FAMILIES, SIMPLEST_MOE, sites
from . import models, serving, space
from .space import Draw, one_in, pick

# One family for each layout of an expert's first matrix: gated, non-gated and interleaved. The usual one twice.
_EXPERT_LAYOUTS = (
    SIMPLEST_MOE,
    *models.one_for_each(models.MOE_FAMILIES, lambda family: (family.gated, family.interleaved)),
)
_CUDA_ALIGNERS: tuple[Aligner, ...] = ("classic", "virtual")
_PYTHON_ALIGNERS: tuple[Aligner, ...] = ("naive", "torch", "virtual", "virtual")


def _with_remote_routes(case: ServingCase) -> ServingCase:
    steps = tuple(
        replace(step, remote_routes=True) if isinstance(step, Batch) else step for step in case.steps
    )
    return replace(case, steps=steps)


@st.composite
def moe_kernel_cases(draw: Draw, virtual: bool) -> ServingCase:
    large = serving.large_sizes(draw)
    model = serving.model_for(draw, _EXPERT_LAYOUTS, Layout(), True, large | {"one layer"})
    model = replace(model, fused_shared_expert=model.family == SIMPLEST_MOE and one_in(draw, 8))
    server = serving.server_for(draw, serving.BACKENDS, large)
    if virtual and server.dtype == "float32" and not one_in(draw, 8):
        # As in `with_adapters`: these kernels are written for half precision.
        server = replace(server, dtype=pick(draw, ("float16", "bfloat16")))
    case = serving.with_adapters(draw, "moe-kernels", model, Layout(), server, serving.experts)
    # With this many slots, 33 experts make more than 1,024 virtual ones.
    slots = 32 if virtual and model.experts > 32 and len(large) == 1 else case.server.slots
    case = replace(case, server=replace(case.server, virtual_experts=virtual, slots=slots))
    case = serving.with_batches(
        draw, case, large, graphs=not (large or model.fused_shared_expert) and one_in(draw, 4)
    )
    return _with_remote_routes(case) if one_in(draw, 3) else case


@st.composite
def bare_hook_cases(draw: Draw) -> ServingCase:
    """One hook at a time. With no adapter to load, many experts and many slots cost little."""
    large = serving.large_sizes(draw)
    family = pick(draw, [name for name in _EXPERT_LAYOUTS if not FAMILIES[name].interleaved])
    layers = (FAMILIES[family].typical_layer(moe=True),)
    model = replace(models.model(draw, family, layers, Layout(), large), shared_inner=0)
    server = serving.server_for(draw, ("triton",), large)
    case = serving.with_adapters(draw, "moe-kernels", model, Layout(), server, serving.experts)
    site = pick(draw, [site for site in sites(model) if site.experts])
    one_hook = tuple(replace(a, targets=tuple(part.target for part in site.parts)) for a in case.adapters)
    virtual = case.server.virtual_experts
    wide = virtual and large == {"experts"}
    slots = 1024 // model.experts + pick(draw, (0, 1)) if wide else len(one_hook) + pick(draw, (1, 2))
    case = replace(case, adapters=one_hook, server=replace(case.server, bare=True, slots=slots))
    case = serving.with_batches(draw, case, large | {"one batch"})
    if virtual and not wide and one_in(draw, 2):
        # As for a graph's padding, the base model's tokens then map to no slot.
        case = replace(case, server=replace(case.server, slots=len(one_hook)))
    return _with_remote_routes(case) if one_in(draw, 3) else case


@st.composite
def production_cases(draw: Draw, name: str, virtual: bool) -> ServingCase:
    """One MoE layer of a published model as a rank of eight sees it, with up to 2,049 tokens."""
    shape = space.current().models[name]
    inner = max(8, shape.expert_inner // 8)
    model = Model(
        SIMPLEST_MOE, (MOE,), shape.hidden, experts=shape.experts, top_k=shape.top_k, expert_inner=inner
    )
    targets = tuple(part.target for site in sites(model) if site.experts for part in site.parts)
    adapter = Adapter(4, 8.0, targets, expert_format="packed", shared_outer=one_in(draw, 2))
    server = replace(serving.server_for(draw, ("triton",)), max_rank=16, slots=5, virtual_experts=virtual)
    if server.dtype == "float32":
        # Nobody serves it, and with virtual experts it would stop before any value is compared.
        server = replace(server, dtype="bfloat16")
    # The reference's time and memory grow with tokens times width.
    quarter = min(512, (1 << 20) // shape.hidden)
    batch = Batch((Request(0, 2 * quarter), Request(None, quarter), Request(0, quarter + 1)))
    return ServingCase("moe-kernels", model, Layout(), server, (adapter,), (batch,), seed=space.seed(draw))


def _segments(draw: Draw, slots: int, least: int) -> tuple[Segment, ...]:
    # The mapping kernel's block is 256 tokens.
    lengths = (1, 2, 0, 3, 17) if not one_in(draw, 4) else (1, 0, 255, 256, 257, 600)
    return tuple(
        Segment(pick(draw, range(slots)), pick(draw, lengths)) for _ in range(pick(draw, range(least, 6)))
    )


@st.composite
def mapping_cases(draw: Draw, on_kernel: bool) -> MappingCase:
    ranks = tuple(pick(draw, (1, 0, 8)) for _ in range(pick(draw, (1, 2, 3, 5))))
    foreign = (0, 1, 2, 300) if one_in(draw, 3) else (0,)
    steps = tuple(
        MappingStep(_segments(draw, len(ranks), 0), pick(draw, foreign)) for _ in range(pick(draw, (1, 2, 3)))
    )
    buffer = max(step.tokens for step in steps) + pick(draw, (0, 1, 40)) if one_in(draw, 2) else 0
    return MappingCase("kernel" if on_kernel else "fallback", ranks, steps, buffer)


@st.composite
def alignment_cases(draw: Draw, cuda: bool) -> AlignmentCase:
    """Without `cuda`, those that SGLang has in Python, and the wrappers that size a CUDA aligner's buffers."""
    path = pick(draw, _CUDA_ALIGNERS if cuda else _PYTHON_ALIGNERS)
    experts, slots = pick(draw, (1, 2, 8, 33, 64, 65, 256, 384)), pick(draw, (1, 2, 4, 8))
    segments = (Segment(pick(draw, range(slots))), *_segments(draw, slots, 0))
    return AlignmentCase(
        path=path,
        experts=experts,
        top_k=min(experts, pick(draw, (1, 2, 8))),
        block=pick(draw, (16, 32, 64)),
        slots=slots,
        segments=segments,
        remote_routes=one_in(draw, 3),
        routes_past_end=(cuda or path != "virtual") and one_in(draw, 4),
        seed=space.seed(draw),
    )
