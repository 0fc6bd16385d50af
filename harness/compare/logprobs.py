"""Compares each token's logprob with what a trainer computes, and looks for the first layer that diverges."""

import numpy as np

from ...reference.trainer import Prompt, Trainer
from ...strategies.cases.observations import Observation, Spot
from ...strategies.cases.types import Batch, ServingCase
from ...strategies.cases.wording import whose
from ..verdicts import Discrepancy, Drift, Outcome
from .values import picture


def _first_divergence(case: ServingCase, prompt: Prompt, seen: Observation, spot: Spot, rows: slice) -> str:
    for layer in range(len(case.model.layers)):
        got = seen.tensors.get(Spot(spot.rank, spot.step, layer, "hidden"))
        if got is not None and prompt.diverges(layer, got[rows]):
            return f"layer {layer} is the first that diverges"
    return "no decoder layer diverges, which leaves the LM head"


def compare(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    trainer = Trainer(case)
    outcome.drift = Drift()
    for step, batch in enumerate(case.steps):
        if not isinstance(batch, Batch) or not any(spot.step == step for spot in seen.tensors):
            continue
        for prompt in trainer.prompts(step):
            outcome.effective |= prompt.shows_an_effect()
            for rank in range(case.layout.tp):
                spot = Spot(rank, step, None, "logprobs")
                if rank // case.layout.attention_tp != prompt.request.dp_rank or spot not in seen.tensors:
                    continue
                got = seen.tensors[spot][prompt.local_rows]
                adapter = -1 if prompt.request.adapter is None else prompt.request.adapter
                if got.shape != prompt.logprobs.shape:
                    outcome.discrepancies.append(
                        Discrepancy("wrong-shape", "logprobs", f"rank {rank}: logprobs are missing")
                    )
                    continue
                difference, sure = np.abs(got - prompt.logprobs), np.isfinite(prompt.bounds)
                drift = (
                    Drift(float(difference[sure].max()), float(difference[sure].mean()), int(sure.sum()))
                    if sure.any()
                    else Drift()
                )
                wrong = ~(difference <= prompt.bounds)
                if np.isfinite(drift.largest):
                    outcome.drift += drift
                if wrong.any():
                    token = int(np.argmax(wrong))
                    message = (
                        f"rank {rank}, step {step}, token {prompt.local_rows.start + token} ({whose(adapter)}): "
                        f"logprob {got[token]:.6g}, expected {prompt.logprobs[token]:.6g} "
                        f"within {prompt.bounds[token]:.2g}\n"
                        f"largest difference {drift.largest:.3g}, mean {drift.mean:.3g}; "
                        f"{_first_divergence(case, prompt, seen, spot, prompt.local_rows)}"
                    )
                    outcome.discrepancies.append(
                        Discrepancy("wrong-value", "logprobs", message, adapter, picture(wrong[None]))
                    )
