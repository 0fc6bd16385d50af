"""The scheduler's batch and the model runner, reduced to what `ForwardBatch` reads from them.

SGLang's own batch construction runs on these, so it alone decides what LoRA is told about a step.
"""

import functools
from typing import Any

import torch

from ...cases.types import Batch, Mode, Request
from ..bridge.features import UTILS, find, need
from .attention import CACHE
from .stubs import Stub, initial_values
from .usage import note

_FORWARD_BATCH = "sglang.srt.model_executor.forward_batch_info"
_BATCH = "sglang.srt.managers.schedule_batch"
_REQUEST = (_BATCH, "sglang.srt.managers.req")


@functools.cache
def real_classes() -> dict[str, list[Any]]:
    """What each stub stands in for. Older releases hand the runner a copy of the batch, of a class of its own."""
    return {
        "batch": [need("ScheduleBatch", _BATCH), find("ModelWorkerBatch", _BATCH)],
        "request": [need("Req", *_REQUEST)],
        "runner": [need("ModelRunner", "sglang.srt.model_executor.model_runner")],
        "config": [need("ModelConfig", "sglang.srt.configs.model_config")],
        "attention": [need("AttentionBackend", "sglang.srt.layers.attention.base_attn_backend")],
        "drafts": [need("SpecInput", "sglang.srt.speculative.spec_info")],
        "kv": [find("ReqKvInfo", *_REQUEST)],
        "logprob": [find("ReqLogprob", *_REQUEST)],
        "parallel": [find("ParallelState", "sglang.srt.distributed.parallel_state_wrapper")],
        "ngrams": [
            find(
                "NgramEmbeddingManager",
                "sglang.srt.model_executor.model_runner_components.ngram_embedding_manager",
            )
        ],
    }


def read_defaults() -> None:
    """Done once before the workers fork, it saves each of them parsing these classes."""
    for kinds in real_classes().values():
        for kind in filter(None, kinds):
            initial_values(kind)


def _stub(role: str, **attributes: Any) -> Stub:
    return Stub(real_classes()[role], **attributes)


def model_runner(config: Any, arguments: Any, manager: Any, device: str) -> Stub:
    note("scheduler")
    attention = _stub(
        "attention",
        get_cuda_graph_seq_len_fill_value=lambda: 1,
        get_cpu_graph_seq_len_fill_value=lambda: 1,
        late_layer_num_tokens=lambda _: None,
    )
    vars(attention)["resolve"] = lambda _: attention
    no_context_parallelism = {"dcp_size": 1, "attn_dcp_size": 1}
    gathered = find("require_gathered_buffer", "sglang.srt.layers.dp_attention", *UTILS)
    return _stub(
        "runner",
        device=device,
        server_args=arguments,
        lora_manager=manager,
        model_config=_stub(
            "config",
            hf_config=config,
            hf_text_config=config.get_text_config(),
            model_is_mrope=False,
            requires_mm_token_modalities=False,
        ),
        enable_elastic_ep=False,
        is_hybrid_swa=False,
        model_is_mrope=False,
        use_ngram_embedding=False,
        _linear_attn_registry_cache=None,
        attn_backend=attention,
        token_to_kv_pool=CACHE,
        kv_index_translator=CACHE,
        prefill_attention_backend_str="torch_native",
        ngram_embedding_manager=_stub("ngrams", enabled=False),
        runner_ids=CACHE,
        ps=_stub("parallel", **no_context_parallelism),
        **no_context_parallelism,
        attn_tp_sequence_sharded=lambda _: gathered(),
    )


def forward_mode(mode: Mode | None) -> Any:
    modes = need("ForwardMode", _FORWARD_BATCH)
    return {"prefill": modes.EXTEND, "decode": modes.DECODE, "verify": modes.TARGET_VERIFY, None: modes.IDLE}[
        mode
    ]


def _scored(batch: Batch, request: Request) -> int:
    return request.tokens if batch.scores_prompt or batch.mode_on(request.dp_rank) != "prefill" else 1


def schedule_batch(
    batch: Batch, dp_rank: int, dp: int, lora_ids: list[str | None], ids: torch.Tensor
) -> Stub:
    requests, device = batch.on_rank(dp_rank), ids.device
    mode = batch.mode_on(dp_rank) if requests else None
    lengths = [request.tokens for request in requests]
    zeros = [0] * len(requests)
    sequence_lengths = torch.tensor(lengths, dtype=torch.int64)
    hidden_mode = need("CaptureHiddenMode", _FORWARD_BATCH).NULL
    scheduled = _stub(
        "batch",
        forward_mode=forward_mode(mode),
        reqs=[
            _stub(
                "request",
                lora_id=lora_id,
                rid=str(row),
                kv=_stub("kv"),
                logprob=_stub("logprob"),
                full_untruncated_fill_ids=(),
            )
            for row, lora_id in enumerate(lora_ids)
        ],
        lora_ids=list(lora_ids),
        input_ids=ids,
        req_pool_indices=torch.arange(len(requests), device=device),
        seq_lens=sequence_lengths.to(device),
        orig_seq_lens=sequence_lengths.to(device),
        seq_lens_cpu=sequence_lengths,
        seq_lens_sum=sum(lengths),
        out_cache_loc=torch.arange(len(ids), device=device),
        return_logprob=mode == "prefill" and batch.scores_prompt,
        capture_hidden_mode=hidden_mode,
        return_hidden_states_mode=hidden_mode,
        spec_algorithm=need("SpeculativeAlgorithm", "sglang.srt.speculative.spec_info").NONE,
        is_extend_in_batch=any(batch.mode_on(request.dp_rank) == "prefill" for request in batch.requests),
        top_logprobs_nums=zeros,
        token_ids_logprobs=[None] * len(requests),
        device=device,
    )
    if mode == "prefill":
        vars(scheduled).update(
            extend_num_tokens=len(ids),
            extend_lens=lengths,
            extend_seq_lens=lengths,
            prefix_lens=zeros,
            extend_prefix_lens=zeros,
            extend_logprob_start_lens=zeros,
        )
    if mode == "verify":
        width = lengths[0]
        positions = torch.arange(len(ids), device=device) % width
        vars(scheduled)["spec_info"] = _stub(
            "drafts", draft_token_num=width, num_tokens_per_req=width, positions=positions
        )
    if dp > 1:
        by_rank = [batch.on_rank(rank) for rank in range(dp)]
        vars(scheduled).update(
            global_num_tokens=[sum(request.tokens for request in own) for own in by_rank],
            global_num_tokens_for_logprob=[
                sum(_scored(batch, request) for request in own) for own in by_rank
            ],
        )
    return scheduled
