"""The cases that `check` runs for a model, a launch command and adapters."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...cases import shapes
from ...cases.checks import kinds
from ...cases.inputs import BadInput
from ...cases.types import Adapter, Batch, Layout, Mode, Model, Request, Server, ServingCase
from ...cases.validity import layout_problem, problem
from ...models.registry import FAMILIES, sites
from ...models.sites import padded_vocab
from ...strategies import serving
from ...strategies.adapters import on_experts
from .launch import Launch
from .views import GivenAdapter, outline

_DEFAULT_RANK = 16


@dataclass(frozen=True)
class Trial:
    name: str
    case: ServingCase
    # The flags are not the user's, so a refusal says nothing about their launch.
    is_hypothetical: bool = False


def layout_text(layout: Layout) -> str:
    return " ".join(
        f"{name} {size}" for name in ("tp", "ep", "dp") if (size := getattr(layout, name)) > 1 or name == "tp"
    )


class Planner:
    def __init__(self, model: Model, launch: Launch, seed: int) -> None:
        self._launch, self._seed, layout = launch, seed, launch.layout
        model = outline(model)
        if all(layer.ffn != "dense" for layer in model.layers):
            model = replace(model, inner=layout.tp)
        if padded_vocab(model) - model.vocab >= padded_vocab(model) // layout.tp:
            model = replace(model, vocab=padded_vocab(model))
        if reason := layout_problem(model, layout):
            raise BadInput(f"SGLang cannot run this model at {layout_text(layout)}: {reason}")
        self._model = model

    def generated(self) -> list[GivenAdapter]:
        launch, rank = self._launch, self._launch.max_rank or _DEFAULT_RANK
        named = set(launch.targets)
        chosen = [
            site
            for site in sites(self._model)
            if named == {"all"}
            or (named & {site.module, *(p.name for p in site.parts)} if named else site.layer is not None)
        ]
        if not chosen:
            raise BadInput(
                f"this model has none of the modules that --lora-target-modules names: {' '.join(launch.targets)}"
            )
        adapter = Adapter(
            rank, 2.0 * rank, tuple(dict.fromkeys(part.target for site in chosen for part in site.parts))
        )
        if on_experts(adapter):
            fused, outer = FAMILIES[self._model.family].interleaved, launch.server.declare_shared_outer
            adapter = replace(adapter, expert_format="packed", fused=fused, shared_outer=outer)
        smaller = replace(adapter, rank=(rank + 1) // 2, alpha=float((rank + 1) // 2))
        return [
            GivenAdapter(f"generated, rank {one.rank}", [one]) for one in dict.fromkeys((adapter, smaller))
        ]

    def _server(self, adapters: Sequence[Adapter]) -> Server:
        launch, experts = self._launch, any(map(on_experts, adapters))
        server = replace(
            launch.server,
            max_rank=launch.max_rank or max(adapter.rank for adapter in adapters),
            virtual_experts=launch.server.virtual_experts
            and experts
            and launch.server.backend != "triton_v2",
            declare_shared_outer=launch.server.declare_shared_outer and experts,
        )
        if launch.targets:
            return (
                replace(server, targets="all")
                if "all" in launch.targets
                else replace(server, listed_targets=launch.targets)
            )
        return replace(server, targets="omitted" if launch.max_rank else "inferred")

    def _batches(self, case: ServingCase) -> Iterator[Batch]:
        draw, dp = random.Random(self._seed), case.layout.dp
        askers = [*range(len(case.adapters)), None]
        later: Mode = "verify" if self._launch.speculates and dp == 1 else "decode"
        for start in range(0, len(askers), case.server.slots):
            for mode in ("prefill", later):
                together = askers[start : start + case.server.slots]
                lengths = {"prefill": (2, 3, 4), "decode": (1,), "verify": (2,)}[mode]
                order = draw.sample(together, len(together))
                requests = [
                    Request(asker, draw.choice(lengths), position % dp)
                    for position, asker in enumerate(order)
                ]
                yield Batch(tuple(requests), mode)

    def _case(self, check: str, model: Model, layout: Layout, adapters: Sequence[Adapter]) -> ServingCase:
        # DP attention takes pinned adapters only.
        adapters = tuple(replace(adapter, pinned=layout.dp > 1) for adapter in adapters)
        case = ServingCase(check, model, layout, self._server(adapters), adapters, seed=self._seed)
        return case if case.kind.pool_only else replace(case, steps=tuple(self._batches(case)))

    def _live(self, adapters: Sequence[Adapter]) -> list[ServingCase]:
        """At the launch's own layout if the suite can run it, and at the nearest one for what that leaves out."""
        asked = self._launch.layout
        narrow = math.gcd(asked.attention_tp, 8)
        nearby = (
            Layout(asked.attention_tp, math.gcd(asked.ep, asked.attention_tp)),
            Layout(narrow),
            Layout(),
        )
        cases = [
            self._case("layers", shapes.twin(self._model, one), one, adapters) for one in (asked, *nearby)
        ]
        if reason := problem(replace(cases[-1], adapters=cases[0].adapters)):
            raise BadInput(f"these flags cannot serve the adapter: {reason}")
        valid = [case for case in cases if not problem(case)]
        outside_decoder = {"embed_tokens", "lm_head", "kv_b_proj"} & {
            name for a in adapters for name in a.targets
        }
        return valid[: 2 if valid[0].layout.dp > 1 and outside_decoder else 1]

    def at_startup(self, *adapters: Adapter) -> list[Trial]:
        return [
            Trial(f"values at start-up, {layout_text(case.layout)}", case) for case in self._live(adapters)
        ]

    def late(self, adapter: Adapter) -> Trial:
        case = serving.loaded_late(self._live([adapter])[0], {0})
        if not self._launch.targets:
            # A server that starts empty has to be told. An operator would list the adapter's own targets.
            names = json.loads(dict(adapter.settings).get("target_modules", "[]"))
            listed = (
                tuple(sorted({name.rpartition(".")[2] for name in names})) if isinstance(names, list) else ()
            )
            case = replace(
                case,
                server=replace(
                    case.server, targets="listed" if listed or not names else "all", listed_targets=listed
                ),
            )
        return Trial(f"values when loaded late, {layout_text(case.layout)}", case, not self._launch.targets)

    def _for_the_pool(self, check: str, model: Model, adapter: Adapter) -> ServingCase:
        """Scales and settings have their say in the values. Here they would only blur the rows."""
        plain = replace(
            adapter, alpha=float(adapter.rank), rslora=False, rank_pattern=(), alpha_pattern=(), settings=()
        )
        plain = replace(plain, at_startup=not kinds()[check].allocates_only, renames=())
        case = self._case(check, model, self._launch.layout, [plain])
        return replace(
            case,
            server=replace(
                case.server, targets="listed", listed_targets=(), declare_shared_outer=adapter.shared_outer
            ),
        )

    def pool(self, adapter: Adapter) -> list[Trial]:
        layout = self._launch.layout
        trials = [
            Trial(
                f"true buffer sizes on every rank, {layout_text(layout)}",
                self._for_the_pool("sizing", self._model, adapter),
            )
        ]
        if self._live([adapter])[0].layout != layout and adapter.expert_format != "peft":
            slicing = self._for_the_pool("slicing", shapes.twin(self._model, layout), adapter)
            trials.append(Trial(f"slices on every rank, {layout_text(layout)}", slicing))
        return trials

    def strays(self, given: GivenAdapter) -> Trial:
        case = self._case(
            "layers",
            shapes.twin(self._model, Layout()),
            Layout(),
            [replace(given.views[0], strays=tuple(given.strays))],
        )
        return Trial("tensors for other modules", replace(case, steps=(Batch(),)))
