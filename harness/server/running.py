"""Finds out what a running server serves, by asking it."""

import functools
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...cases import launches, noise, server_flags
from ...cases.inputs import BadInput
from ...cases.running import MOST_SLOTS_TO_FILL, RunningModel
from ...models.derived import configs, generated
from ...models.derived.twins import Derived
from ...models.keys import expert_of, module_name
from ...models.projections import Projection, site_of
from ...models.published import PublishedConfig
from ..adapters.update import AdapterUpdate
from ..adapters.writing import PlainAdapter
from ..deployments import adapter_folder, given_files, hub, model_config, secrets
from ..errors import CannotTest
from ..known import KnownFindings
from ..targets import OLDEST, Target, as_release, too_old
from .client import Declined, Question, Scored, ServerClient
from .folders import Generated, SharedFolder
from .options import ServerOptions, Survey
from .record import OnRecord, on_paper

# The flags that are read, with what stands for one that a release lacks. Older releases tell their keys too.
_FLAGS: dict[str, Any] = {
    **dict.fromkeys(("tp_size", "ep_size", "pp_size", "dp_size", "attn_dp_size", "tokenizer_worker_num"), 1),
    **dict.fromkeys(
        ("enable_lora", "max_lora_rank", "lora_target_modules", "lora_backend", "max_host_loras")
    ),
    **dict.fromkeys(("experts_shared_outer_loras", "lora_use_virtual_experts", "lora_strict_loading")),
    **dict.fromkeys(("enable_lora_overlap_loading", "lora_drain_wait_threshold", "speculative_algorithm")),
    **dict.fromkeys(("dtype", "model_impl", "moe_dense_tp_size", "moe_runner_backend", "disable_cuda_graph")),
    "disable_shared_experts_fusion": None,
    "max_device_loras": 8,
}
_USUAL = (generated.ATTENTION, generated.MLP, generated.VOCABULARY)
_DOES_NOT_FIT = re.compile("incompatible with the current LoRA memory pool")
_NO_SLOT = re.compile("no slot is free|pin all slots")


def _flags_in(info: dict[str, Any]) -> dict[str, Any]:
    renamed = {old: new for old, new in server_flags.pinned_names(info).items() if old in info}
    if info.get("attn_dp_size", 1) > 1:
        renamed.pop("dp_size", None)
    values = {name: value for name, value in info.items() if name not in renamed}
    values |= {new: info[old] for old, new in renamed.items() if info[old] is not None}
    return {name: default if values.get(name) is None else values[name] for name, default in _FLAGS.items()}


def _obstacle(info: dict[str, Any], flags: dict[str, Any]) -> str | None:
    if not flags["enable_lora"]:
        return "has LoRA off; start it with --enable-lora"
    if info.get("is_embedding"):
        return "serves embeddings, and the laws need logprobs"
    if info.get("disaggregation_mode") not in (None, "null"):
        return "is one half of a disaggregated pair"
    return (
        "has data-parallel replicas, which load no adapter while they run" if flags["dp_size"] > 1 else None
    )


def _widths(model: Derived) -> object:
    return [(one.path, one.inputs, one.outputs, one.experts) for one in generated.projections(model.whole)]


def _model(given: str | None, info: dict[str, Any], about: dict[str, Any]) -> Derived:
    """An adapter for another model would load, and kill the server at its first request."""
    path, overrides = str(info.get("model_path")), json.loads(info.get("json_model_override_args") or "{}")
    local = Path(path, "config.json")
    # Unlike Path.is_file, this does not raise for another user's folder.
    own = local if os.access(local, os.R_OK) else hub.cached_config(path, info.get("revision"))
    readable = PublishedConfig(own) if own else None
    if not (config := model_config.published(given) if given else readable):
        raise BadInput(
            f"the server's model {secrets.hidden(path)} cannot be read from here; give it with --model"
        )
    model, served = given_files.model_of(config, overrides), about.get("architectures")
    named = (config.outer | overrides).get("architectures")
    # SGLang serves a few models through a class of another name.
    if (
        served
        and named
        and served[0] != named[0]
        and about.get("model_type") != config.outer.get("model_type")
    ):
        raise BadInput(
            f"{config.path} is for {named[0]}, and the server runs {served[0]}; give its config with --model"
        )
    if given and readable and _widths(given_files.model_of(readable, overrides)) != _widths(model):
        raise BadInput(f"{config.path} has other sizes than the server's own {readable.path}")
    return model


class RunningServer:
    def __init__(self, client: ServerClient, options: ServerOptions, known: KnownFindings) -> None:
        self.client, self.folder = client, SharedFolder(client.folder)
        info = client.get("server_info")
        if not isinstance(info.get("model_path"), str) or "enable_lora" not in info:
            raise CannotTest(f"{client.url} does not tell its flags; name SGLang's own server, not a router")
        version = as_release(str(info.get("version")))
        # A checkout that was installed without its tags says 0.0.0.
        version = version if version and any(version.release) else None
        if version and version < OLDEST:
            raise CannotTest(too_old(version))
        self.target, self.flags = Target(Path(), version, client.url), _flags_in(info)
        self.survey = Survey(dict(self.flags), options.for_replay)
        client.on_request = functools.partial(setattr, self.survey, "requests")
        if obstacle := _obstacle(info, self.flags):
            raise CannotTest(f"the server at {client.url} {obstacle}")
        self.has_broken_a_law, self.model_name = False, options.model or info["model_path"]
        self.model = _model(options.model, info, client.get("model_info"))
        self.survey.architecture = configs.architecture_of(self.model.config)
        self.record = OnRecord(known, version, self.model.config, self.flags)
        self.own = functools.cache(
            lambda folder: AdapterUpdate(self.model, adapter_folder.read(Path(folder)))
        )
        own = {path: self.own(path).carried.pairs for path in options.adapters}
        self._tokens = launches.ordinary_tokens(self.model.config)
        client.host_slots, client.pins = self.flags["max_host_loras"], self.flags["attn_dp_size"] > 1
        self.projections = self._served()
        self.flags["max_lora_rank"] = self.flags["max_lora_rank"] or self._max_rank()
        self.flags["experts_shared_outer_loras"] = self._is_shared_outer(bool(info.get("lora_paths")))
        self.projections = self._harmless()
        room, slots = self._room(), self.flags["max_device_loras"]
        self.traits = RunningModel(
            tuple(self.projections),
            self.flags["max_lora_rank"],
            room,
            slots,
            may_fill_the_slots=slots < room and not client.others(),
            kv_heads=configs.text_of(self.model.config).get("num_key_value_heads") or 1,
            top_k=self.model.whole.top_k,
            ep=self.flags["ep_size"],
            dp=self.flags["attn_dp_size"],
            shared_outer=self.flags["experts_shared_outer_loras"],
            most_tokens=min(int(info.get("max_req_input_len") or 1 << 10) - 2, 1 << 10),
            own={path: tuple(sorted(set(map(module_name, pairs)))) for path, pairs in own.items()},
        )

    @property
    def is_in_float16(self) -> bool:
        stored = launches.text_of(self.model.config)
        own = stored.get("dtype") or stored.get("torch_dtype") or self.model.config.get("dtype")
        return self.flags["dtype"] in ("half", "float16") or (
            self.flags["dtype"] == "auto" and own != "bfloat16"
        )

    def prompt(self, seed: int, name: str, length: int) -> list[int]:
        return [self._tokens[n] for n in noise.bits(seed, f"prompt/{name}", (length,)) % len(self._tokens)]

    def question(self, adapter: str | None, ids: list[int], dp_rank: int = 0) -> Question:
        groups = self.flags["attn_dp_size"]
        return Question(adapter, ids, dp_rank % groups if groups > 1 else None)

    def warning(self, plain: PlainAdapter, is_a_batch: bool = False) -> str | None:
        return self.record.warning(on_paper(plain.config, plain.shapes), self.projections, is_a_batch)

    def _small(self, projections: Sequence[Projection], rank: int = 1) -> PlainAdapter:
        paths, is_shared = (
            tuple(one.path for one in projections),
            bool(self.flags["experts_shared_outer_loras"]),
        )
        return Generated(paths, rank, zeros="both", experts=range(1)).plain(projections, is_shared)

    def _takes(self, projections: Sequence[Projection], rank: int = 1) -> bool:
        """A load alone runs nothing."""
        with self.folder.scratch():
            path = self.folder.write(self._small(projections, rank)).at(1)
            try:
                with self.client.serving(path):
                    return True
            except Declined as reason:
                if _DOES_NOT_FIT.search(str(reason)):
                    return False
                if _NO_SLOT.search(str(reason)):
                    raise CannotTest(f"the server at {self.client.url} has no free slot: {reason}") from None
                raise CannotTest(
                    f"the server at {self.client.url} cannot load an adapter from {self.client.folder}; "
                    f"if it cannot read that folder, name one that it can with --shared-folder: {reason}"
                ) from None

    def _leave_out(self, sites: Sequence[Sequence[Projection]], why: str) -> None:
        if kinds := dict.fromkeys(one.kind for site in sites for one in site):
            self.survey.untested.append(f"{', '.join(kinds)}: {why}")

    def _served(self) -> list[Projection]:
        every = [
            one
            for one in generated.projections(self.model.whole)
            # Experts that are modules of their own are no layer of SGLang's.
            if expert_of(one.path) is None and any(kind.fullmatch(one.target) for kind in _USUAL)
        ]
        self.projections, samples = every, _a_site_of_each_kind(every)
        warnings = [self.warning(self._small(site)) for site in samples]
        if all(warnings):
            raise CannotTest(
                f"nothing was sent to {self.client.url}, whose launch is {next(iter(warnings), 'unknown')}"
            )
        taken = [site for site in samples if self._takes(site)]
        self._leave_out([site for site in samples if site not in taken], "the server has no buffers for them")
        if not self.flags["lora_target_modules"]:
            self.flags["lora_target_modules"] = sorted({one.target for site in taken for one in site})
        return _of_the_kinds(every, taken)

    def _harmless(self) -> list[Projection]:
        by_warning: dict[str | None, list[list[Projection]]] = {}
        for site in _a_site_of_each_kind(self.projections):
            by_warning.setdefault(self.warning(self._small(site)), []).append(site)
        harmless = by_warning.pop(None, [])
        for warning, sites in by_warning.items():
            self._leave_out(sites, f"not sent, since that is {warning}")
        if not harmless:
            raise CannotTest(
                f"no adapter can be sent to {self.client.url}: {'; '.join(self.survey.untested)}"
            )
        return _of_the_kinds(self.projections, harmless)

    def _max_rank(self) -> int:
        """A server that has taken it from its first adapters does not tell it."""
        site, fits, too_large = _a_site_of_each_kind(self.projections)[:1], 1, generated.LARGEST_RANK + 1
        while site and fits + 1 < too_large:
            middle = min(2 * fits, (fits + too_large) // 2)
            fits, too_large = (middle, too_large) if self._takes(site[0], middle) else (fits, middle)
        return fits

    def _is_shared_outer(self, has_started_with_adapters: bool) -> bool:
        """Nor does it tell this. Only in such a pool does the shared A reach an expert other than the first."""
        declared = self.flags["experts_shared_outer_loras"]
        routed = next((site for site in _a_site_of_each_kind(self.projections) if site[0].experts > 1), None)
        if (
            declared is not None
            or not (routed and has_started_with_adapters)
            or self.warning(self._small(routed))
        ):
            return bool(declared)
        paths, question = tuple(one.path for one in routed), self.prompt(0, "pool", 32)
        answers: list[Scored] = []
        with self.folder.scratch():
            for zeros in (None, "B", "B"):
                plain = Generated(paths, zeros=zeros, experts=range(1, routed[0].experts)).plain(routed, True)
                with self.client.serving(self.folder.write(plain).at(16)) as name:
                    answers += self.client.score([self.question(name, question)], 1)
        if answers[0] == answers[1]:
            return False
        if answers[1] != answers[2]:
            # Numbered experts would kill a shared-outer pool, so doubt must not pass for either answer.
            self._leave_out([routed], "the server is too noisy to tell whether its pool is shared-outer")
            self.projections = [one for one in self.projections if not one.experts]
        return answers[1] == answers[2]

    def _room(self) -> int:
        """Where a limit counts the base model among a batch's adapters, one is left for it."""
        room = min(self.client.free_host_slots(), max((self.client.host_slots or 1 << 10) - 1, 1))
        if not self.client.pins:
            return int(min(room, MOST_SLOTS_TO_FILL + 1))
        # Every adapter is pinned then, and one slot must stay free.
        return int(max(min(room, self.flags["max_device_loras"] - 1 - len(self.client.others()), 3), 1))


def _a_site_of_each_kind(projections: Sequence[Projection]) -> list[list[Projection]]:
    sites = (list(own) for _, own in itertools.groupby(sorted(projections, key=_site), _site))
    return list({module_name(_site(site[0])): site for site in sites}.values())


def _site(projection: Projection) -> str:
    return site_of(projection.path)


def _of_the_kinds(
    projections: Sequence[Projection], sites: Sequence[Sequence[Projection]]
) -> list[Projection]:
    kinds = {one.kind for site in sites for one in site}
    return [one for one in projections if one.kind in kinds]
