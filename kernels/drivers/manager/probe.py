"""Feeds one site the case's input, and notes what comes out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from ....cases import activations
from ....cases.noise import Floats
from ....cases.observations import Observation, Spot
from ....models.sites import Site
from ...bridge import files, runtime
from ...bridge.features import need
from ..tensors import Rows, as_array
from .server import ServerRank


@contextlib.contextmanager
def _noting_reductions() -> Iterator[list[Any]]:
    coordinator = need("GroupCoordinator", "sglang.srt.distributed.parallel_state")
    stock, seen = coordinator.all_reduce, list[Any]()

    def all_reduce(group: Any, *args: Any, **kwargs: Any) -> Any:
        seen.append(group)
        return stock(group, *args, **kwargs)

    with mock.patch.object(coordinator, "all_reduce", all_reduce):
        yield seen


class Probe:
    def __init__(self, server: ServerRank, step: int, seen: Observation) -> None:
        self.server, self.step, self.seen = server, step, seen
        self.case = server.case

    def _tensor(self, values: Floats) -> torch.Tensor:
        return files.as_tensor(values, self.case.server.dtype, self.server.context.device)

    def _behind_others(self, rows: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        before = self.case.server.tokens_before
        return torch.cat([other.expand(before, *rows.shape[1:]), rows]) if before else rows

    def _group(self, site: Site) -> Any:
        return runtime.group("attn_tp" if site.group == "attention" else "tp")

    def _input(self, site: Site, rows: Rows) -> torch.Tensor:
        if site.name == "embed_tokens":
            return torch.from_numpy(rows.spread(activations.token_ids(self.case, self.step))).to(
                self.server.context.device
            )
        values = rows.spread(activations.site_input(self.case, self.step, site))
        if site.split == "inputs":
            group = self._group(site)
            values = np.split(values, group.world_size, axis=1)[group.rank_in_group]
        return self._tensor(values)

    def _routes(self, site: Site, rows: Rows, hidden: torch.Tensor) -> Any:
        routing = activations.routing(self.case, self.step, site.layer)

        def placed(values: Any, padding: Any, dtype: torch.dtype) -> torch.Tensor:
            own = torch.from_numpy(rows.spread(values, padding)).to(hidden.device, dtype)
            return self._behind_others(own, own[:1])

        logits = placed(routing.logits, np.arange(site.experts), torch.float32)
        if self.case.tier == "real":
            return self.server.modules.router_at(site)(hidden, logits)
        experts = placed(routing.experts, np.arange(self.case.model.top_k), torch.int32)
        output = need("StandardTopKOutput", "sglang.srt.layers.moe.topk")
        return output(placed(routing.weights, 1, torch.float32), experts, logits)

    def _may_work_in_place(self, site: Site) -> bool:
        """The experts may, unless a graph's second stream reads the same input for the shared expert."""
        in_graph = self.case.graph_size(activations.batch_at(self.case, self.step)) is not None
        is_wrapped = hasattr(self.server.modules.at(site), "base_layer")
        return bool(site.experts) and not (in_graph and is_wrapped and self.case.model.shared_inner)

    def feed(self, site: Site, rows: Rows, forward: Callable[..., Any]) -> Any:
        """Runs `forward` on the site's input. An expert site stands for the whole MoE layer."""
        spot = Spot(self.server.context.rank, self.step, site.layer, "experts" if site.experts else site.name)
        own = self._input(site, rows)
        # If the other tokens were copies of these, a read from the wrong row would give the right value.
        hidden = self._behind_others(own, own.new_zeros(()))
        original = hidden.clone()
        with _noting_reductions() as reductions:
            result = forward(hidden, self._routes(site, rows, hidden)) if site.experts else forward(hidden)
        output = result[0] if isinstance(result, tuple) else result
        if not self._may_work_in_place(site) and not torch.equal(hidden, original):
            self.seen.overwritten.append(spot)
        if (site.experts or site.split == "inputs") and not reductions:
            # The layer has left the sum over ranks to its caller.
            output = self._group(site).all_reduce(output.clone())
        output = output[self.case.server.tokens_before :]
        self.seen.tensors[spot] = as_array(output[rows.placed] if len(output) == rows.count else output)
        return result
