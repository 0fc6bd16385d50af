"""The scheduler's batch and the model runner, reduced to what `ForwardBatch` reads from them.

SGLang's own batch construction runs on these, so it alone decides what LoRA is told about a step.
"""

from typing import Any

import torch

from ...cases.types import Batch, Mode, Request
from ..bridge.features import find
from .attention import CACHE
from .usage import note

_FORWARD_BATCH = "sglang.srt.model_executor.forward_batch_info"


class Stub:
    """Has the given attributes. Every other one is None, as for a feature that is switched off."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        # SGLang tests for an attention backend's optional hooks with hasattr.
        if name.startswith(("__", "prepare_prefill")):
            raise AttributeError(name)
        return None


def without_init(kind: Any, **attributes: Any) -> Any:
    """An instance with SGLang's methods, but without the processes and sockets that its constructor starts."""
    instance = kind.__new__(kind)
    vars(instance).update(attributes, skipped_init=True)
    return instance


def is_missing_from_a_stand_in(error: BaseException) -> bool:
    return isinstance(error, AttributeError) and "skipped_init" in getattr(error.obj, "__dict__", ())


def model_runner(config: Any, arguments: Any, manager: Any, device: str) -> Stub:
    note("scheduler")
    attention = Stub(
        get_cuda_graph_seq_len_fill_value=lambda: 1,
        get_cpu_graph_seq_len_fill_value=lambda: 1,
        late_layer_num_tokens=lambda _: None,
    )
    vars(attention)["resolve"] = lambda _: attention
    no_context_parallelism = {"dcp_size": 1, "attn_dcp_size": 1}
    gathered = find(
        "require_gathered_buffer",
        "sglang.srt.layers.dp_attention",
        "sglang.srt.utils",
        "sglang.srt.utils.common",
    )
    return Stub(
        device=device,
        server_args=arguments,
        lora_manager=manager,
        model_config=Stub(hf_config=config, hf_text_config=config.get_text_config()),
        attn_backend=attention,
        token_to_kv_pool=CACHE,
        kv_index_translator=CACHE,
        prefill_attention_backend_str="torch_native",
        ngram_embedding_manager=Stub(),
        runner_ids=CACHE,
        ps=Stub(**no_context_parallelism),
        **no_context_parallelism,
        attn_tp_sequence_sharded=lambda _: gathered(),
    )


def forward_mode(mode: Mode | None) -> Any:
    modes = find("ForwardMode", _FORWARD_BATCH)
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
    hidden_mode = find("CaptureHiddenMode", _FORWARD_BATCH).NULL
    scheduled = Stub(
        forward_mode=forward_mode(mode),
        reqs=[
            Stub(lora_id=lora_id, rid=str(row), kv=Stub(), logprob=Stub(), full_untruncated_fill_ids=())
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
        spec_algorithm=find("SpeculativeAlgorithm", "sglang.srt.speculative.spec_info").NONE,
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
        vars(scheduled)["spec_info"] = Stub(
            draft_token_num=width, num_tokens_per_req=width, positions=positions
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
