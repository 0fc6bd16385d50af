"""Each token's logprob is what a trainer computes. A finding names the first layer that diverges."""

from typing import TYPE_CHECKING

import numpy as np

from ...cases.activations import BASE
from ...cases.observations import Observation, Spot
from ...cases.types import Batch, ServingCase
from ...cases.wording import whose
from ..failures import LOGPROBS, Drift, Failure, Outcome, WrongValues
from .base import USING_TRANSFORMERS
from .tensors import picture

if TYPE_CHECKING:
    from ...reference.trainer import ScoredPrompt


def _first_divergence(case: ServingCase, prompt: "ScoredPrompt", seen: Observation, spot: Spot) -> str:
    for layer in range(len(case.model.layers)):
        got = seen.tensors.get(Spot(spot.rank, spot.step, layer, "hidden"))
        if got is not None and prompt.diverges(layer, got[prompt.local_rows]):
            return f"layer {layer} is the first that diverges"
    return "no decoder layer diverges, which leaves the LM head"


def _compare_prompt(
    case: ServingCase, prompt: "ScoredPrompt", seen: Observation, spot: Spot, outcome: Outcome
) -> Drift:
    got, rank, step = seen.tensors[spot][prompt.local_rows], spot.rank, spot.step
    if got.shape != prompt.logprobs.shape:
        message = f"rank {rank}: logprobs are missing"
        outcome.fail("wrong-shape", LOGPROBS, message, rank=rank, step=step)
        return Drift()
    difference = np.abs(got - prompt.logprobs)
    bounded = difference[np.isfinite(prompt.bounds)]
    drift = Drift(float(bounded.max()), float(bounded.mean()), bounded.size) if bounded.size else Drift()
    # Written so that NaN counts as different.
    wrong = ~(difference <= prompt.bounds)
    if wrong.any():
        token = int(np.argmax(wrong))
        adapter = BASE if prompt.request.adapter is None else prompt.request.adapter
        message = (
            f"rank {rank}, step {step}, token {prompt.local_rows.start + token} ({whose(adapter)}): "
            f"logprob {got[token]:.6g}, expected {prompt.logprobs[token]:.6g} within {prompt.bounds[token]:.2g}\n"
            f"largest difference {drift.largest:.3g}, mean {drift.mean:.3g}; "
            f"{_first_divergence(case, prompt, seen, spot)}"
        )
        found = Failure("wrong-value", LOGPROBS, message, adapter, rank, step, picture(wrong[None]))
        leeway = 2 * np.nan_to_num(prompt.bounds)
        outcome.add(found, (spot, prompt.local_rows.start), WrongValues(got, wrong, leeway))
    return drift


def compare(case: ServingCase, seen: Observation, outcome: Outcome) -> None:
    if not seen.tensors:
        return
    with USING_TRANSFORMERS:
        # Imported here because it brings in torch and transformers.
        from ...reference.trainer import Trainer

        trainer, outcome.drift = Trainer(case), Drift()
        for step, batch in enumerate(case.steps):
            if not isinstance(batch, Batch) or not any(spot.step == step for spot in seen.tensors):
                continue
            for prompt in trainer.prompts(step):
                outcome.effective |= prompt.shows_an_effect()
                for rank in range(case.layout.tp):
                    spot = Spot(rank, step, None, "logprobs")
                    if rank // case.layout.attention_tp == prompt.request.dp_rank and spot in seen.tensors:
                        drift = _compare_prompt(case, prompt, seen, spot, outcome)
                        if np.isfinite(drift.largest):
                            outcome.drift += drift
