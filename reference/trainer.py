"""Logprobs as an RL trainer computes them: transformers, in float64, with the adapter merged.

The bound is first order. Each module's output may be off by its own rounding bound, and autograd says how
much of that reaches a logprob. Where rounding could change a router's choice, there is no bound.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from ..cases import activations
from ..cases.activations import BASE, Routing
from ..cases.model_files import checkpoint
from ..cases.noise import Floats, Ints
from ..cases.types import Model, Request, ServingCase
from ..models.registry import hf_config, sites
from .bounds import Bounds
from .formulas import merged

# Between two modules lie at most: a rotation (3 roundings), a residual sum, and a cast on either side.
_ROUNDINGS_BETWEEN_MODULES = 6


def build(model: Model) -> Any:
    settings = hf_config(model, "float32")
    config = getattr(transformers, settings["architectures"][0].replace("ForCausalLM", "Config"))(**settings)
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.no_grad():
        return getattr(transformers, settings["architectures"][0])(config).double().eval()


def merged_weights(case: ServingCase, adapter: int) -> dict[str, Floats]:
    weights = checkpoint(case)
    for site in sites(case.model):
        matrices = [merged(case, adapter, site, part) for part in site.parts]
        if site.experts:
            weights[f"{site.parent}.{site.module}"] = np.concatenate(matrices, axis=1)
            continue
        for part, matrix in zip(site.parts, matrices, strict=True):
            weights[f"{site.path_of(part)}.weight"] = matrix.T if site.name == "embed_tokens" else matrix
    return weights


def _assign(model: Any, weights: dict[str, Floats]) -> None:
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.numel():
                parameter.copy_(torch.from_numpy(weights[name]))


def load(model: Any, case: ServingCase, adapter: int) -> None:
    _assign(model, merged_weights(case, adapter))


class ScoredPrompt:
    """One request's forward pass."""

    def __init__(
        self, trainer: "Trainer", request: Request, ids: Ints, next_ids: Ints, local_rows: slice
    ) -> None:
        self.request, self.local_rows = request, local_rows
        self._trainer, self._case = trainer, trainer.case
        self._adapter = BASE if request.adapter is None else request.adapter
        self._outputs: list[torch.Tensor] = []
        self._errors: list[torch.Tensor] = []
        self._margins: list[torch.Tensor] = []
        self._hidden: list[torch.Tensor] = []
        with torch.no_grad():
            self._base = trainer.score(BASE, ids, next_ids).numpy()
        handles = [
            module.register_forward_hook(self._hook(name)) for name, module in trainer.model.named_modules()
        ]
        with torch.enable_grad():
            scores = trainer.score(self._adapter, ids, next_ids)
            self.logprobs: Floats = scores.detach().numpy()
            self.bounds = np.array([self._bound(score) for score in scores])
            unsure = [
                t
                for margins in self._margins
                for t, gap in enumerate(margins)
                if gap.item() <= self._bound(gap)
            ]
        for handle in handles:
            handle.remove()
        # Log-softmax runs in float32.
        self.bounds += (np.abs(self.logprobs) + self._case.model.vocab) * 2.0**-23
        self.bounds[min(unsure, default=len(ids)) :] = np.inf

    def _site_error(self, name: str, inputs: tuple[Any, ...]) -> Floats | None:
        bounds, x = self._trainer.bounds, inputs[0].detach().numpy()
        for site in sites(self._case.model):
            if site.experts and name == site.parent:
                routing = Routing(inputs[1].numpy(), inputs[2].detach().double().numpy(), np.empty(0))
                return bounds.mixture(np.full(len(x), self._adapter), site, x, routing)
            for position, part in enumerate(site.parts):
                if name == site.path_of(part):
                    is_table = site.name == "embed_tokens"
                    rows = (
                        activations.one_hot(x.ravel(), site.inputs)
                        if is_table
                        else x.reshape(-1, site.inputs)
                    )
                    return bounds.linear(self._adapter, site, rows)[position]
        return None

    def _note_router(self, router: Any, hidden: torch.Tensor) -> None:
        model = self._case.model
        hidden = hidden.reshape(-1, model.hidden)
        if model.top_k < model.experts:
            ranked = (hidden @ router.weight.T).sort(descending=True).values
            self._margins.append(ranked[:, model.top_k - 1] - ranked[:, model.top_k])

    def _hook(self, name: str) -> Any:
        unit = 2.0**-self._trainer.bounds.bits

        def note(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if name.endswith("mlp.gate"):
                self._note_router(module, inputs[0])
                return
            if not isinstance(output, torch.Tensor) or not output.requires_grad or not output.numel():
                return
            # A norm sums its whole row in float32, and so does transformers' own.
            error = output.detach().abs() * (_ROUNDINGS_BETWEEN_MODULES * unit + output.shape[-1] * 2.0**-23)
            if (own := self._site_error(name, inputs) if inputs else None) is not None:
                error = error + torch.from_numpy(own).reshape(output.shape)
            self._outputs.append(output)
            self._errors.append(error)
            if name.rpartition(".")[0] == "model.layers":
                self._hidden.append(output[0])

        return note

    def _bound(self, scalar: torch.Tensor) -> float:
        gradients = torch.autograd.grad(scalar, self._outputs, retain_graph=True, allow_unused=True)
        return sum(
            float((g.abs() * e).sum()) for g, e in zip(gradients, self._errors, strict=True) if g is not None
        )

    def shows_an_effect(self) -> bool:
        return bool((np.abs(self.logprobs - self._base) > 2 * self.bounds).any())

    def diverges(self, layer: int, got: Floats) -> bool:
        """Judged by the entry of the layer's output that differs most."""
        hidden = self._hidden[layer]
        if got.shape != tuple(hidden.shape):
            return False
        difference = np.nan_to_num(np.abs(got - hidden.detach().numpy()), nan=np.inf)
        worst = np.unravel_index(np.argmax(difference), difference.shape)
        with torch.enable_grad():
            return bool(difference[worst] > self._bound(hidden[int(worst[0]), int(worst[1])]))


class Trainer:
    def __init__(self, case: ServingCase) -> None:
        torch.set_num_threads(1)
        self.case, self.bounds = case, Bounds(case)
        self.model = build(case.model)
        self._weights = functools.cache(functools.partial(merged_weights, case))

    def score(self, adapter: int, ids: Ints, next_ids: Ints) -> torch.Tensor:
        _assign(self.model, self._weights(adapter))
        logits = self.model(torch.from_numpy(ids)[None], use_cache=False).logits[0]
        scores: torch.Tensor = logits.log_softmax(-1)[torch.arange(len(ids)), torch.from_numpy(next_ids)]
        return scores

    def prompts(self, step: int) -> Iterator[ScoredPrompt]:
        """Use each before taking the next, which changes the model's weights."""
        batch = activations.batch_at(self.case, step)
        ids, next_ids = activations.token_ids(self.case, step), activations.scored_ids(self.case, step)
        start = 0
        for dp_rank in range(self.case.layout.dp):
            requests = batch.on_rank(dp_rank)
            for request, end in zip(requests, itertools.accumulate(r.tokens for r in requests), strict=True):
                rows = slice(start, start + request.tokens)
                yield ScoredPrompt(self, request, ids[rows], next_ids[rows], slice(end - request.tokens, end))
                start = rows.stop
