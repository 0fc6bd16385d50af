"""The cases that `check` runs for a user's files and launch command."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ...cases import images, launch_facts, launches
from ...cases.adapter_files import adapter_name
from ...cases.checks.architectures import MOST_SERVING_RANKS
from ...cases.facts import holds
from ...cases.inputs import BadInput
from ...cases.launches import flag, parsed, with_flags
from ...cases.types import ArchitectureCase, OtherFile, SavedAdapter
from ...models.derived import configs
from ...models.derived.anatomy import Anatomy
from ..errors import CannotTest
from .command import Command, NamedAdapter
from .given_files import GivenAdapter, GivenFiles

_RUNNERS_ON_A_CPU = ("triton", "lora_triton")
_NEARBY_RANKS = (8, 2, 1)
_WAYS = {"at-start-up": "at start-up", "late": "when loaded late", "as-tensors": "when loaded as tensors"}
_WORDS = {"attn_dp_size": "dp", "dp_size": "replicas"}


@dataclass(frozen=True)
class Trial:
    name: str
    case: ArchitectureCase
    # For each of the case's adapters: the given ones that it stands for, and the number of their view.
    subjects: tuple[tuple[GivenAdapter, ...], ...]
    view: int = 0
    # How a start-up differs from the launch, and whether a pass then says too little.
    difference: str = ""
    is_decisive: bool = True

    @property
    def is_start_up(self) -> bool:
        return self.case.kind.allocates_only

    def of_one(self, index: int) -> "Trial":
        case = replace(self.case, adapters=self.case.adapters[index : index + 1])
        name = f"{self.name}, {self.subjects[index][0].name} alone"
        return Trial(name, case, self.subjects[index : index + 1], self.view)


def layout_text(case: ArchitectureCase) -> str:
    sizes = {_WORDS.get(name, name.removesuffix("_size")): flag(case, name, 1) for name in launches.LAYOUT}
    return " ".join(f"{name} {size}" for name, size in sizes.items() if size > 1 or name == "tp")


class Loading(NamedTuple):
    """How the adapters that the launch does not name reach the server."""

    # None leaves it to the flags.
    way: Literal["at-start-up", "late", "as-tensors"] | None = None
    pins: bool = False

    @property
    def is_into_a_running_server(self) -> bool:
        return self.way in ("late", "as-tensors")


class Planner:
    def __init__(self, files: GivenFiles, command: Command, gpu: str, seed: int, loading: Loading) -> None:
        self.pins = pins = loading.pins
        if pins and not files.adapters[0].folder:
            # One slot must stay free of pinned adapters.
            room = max(command.values.get("max_device_loras", 3) - 1, 1)
            files = dataclasses.replace(files, adapters=files.adapters[:room])
        self.files, self.command, self._gpu, self._seed = files, command, gpu, seed
        # Flags that leave LoRA off are taken to be about the model alone, and the adapters are added to them.
        self.completes_the_command = not command.adapters and not command.values.get("enable_lora")
        is_empty = not command.adapters and not self.completes_the_command
        self._way = loading.way or ("late" if is_empty else "at-start-up")
        self.is_late = self._way != "at-start-up"
        if self.is_late and self.completes_the_command:
            raise BadInput("a server that loads adapters while it runs needs --enable-lora")
        heads = configs.text_of(files.model.config).get("num_attention_heads")
        ranks = command.values.get("tp_size", 1) // command.values.get("attn_dp_size", 1)
        if type(heads) is int and ranks and heads % ranks:
            raise BadInput(
                f"SGLang cannot run this model: {heads} query heads do not divide among {ranks} ranks"
            )
        kv_heads = configs.text_of(files.model.config).get("num_key_value_heads")
        if type(heads) is type(kv_heads) is int and kv_heads and heads % kv_heads:
            raise CannotTest(
                f"the KV heads must divide the query heads, and {kv_heads} does not divide {heads}"
            )

    def _entries(self) -> list[tuple[GivenAdapter, NamedAdapter]]:
        """Each adapter that the server is given, with how the launch names it."""
        adapters, named, local = self.files.adapters, self.command.adapters, self.command.pasted.local
        found = [
            next((given for given in adapters if given.folder and given.folder.is_at(local(one.path))), None)
            for one in named
        ]
        if named and all(found) and len(set(map(id, found))) == len(adapters):
            return list(zip(filter(None, found), named, strict=True))
        if self.is_late and named:
            later = [given for given in adapters if not any(given is one for one in found)]
            return [
                *zip(filter(None, found), named, strict=True),
                *((one, NamedAdapter(None, "", self.pins)) for one in later),
            ]
        # --adapter stands in the place of the command's own.
        further = NamedAdapter(None, "", named[-1].pinned if named else self.pins)
        return list(zip(adapters, itertools.chain(named, itertools.repeat(further)), strict=False))

    def _saved(self, given: GivenAdapter, named: NamedAdapter, twin: Anatomy, view: int) -> SavedAdapter:
        saved = given.carried.on(twin, given.carried.views[view])
        if given.folder:
            saved = replace(saved, is_pickled=given.folder.is_pickled, encoding=given.folder.encoding)
        if others := given.others:
            tensors = given.carried.beside(twin, others.shapes)
            saved = replace(saved, other_file=OtherFile(others.file, tensors, others.is_indexed))
        return replace(saved, loaded="at-start-up" if named.path else self._way, pinned=named.pinned)

    def _case(self, check: str, twin: Anatomy, adapters: Iterable[SavedAdapter]) -> ArchitectureCase:
        variables = tuple(self.command.variables.items())
        return ArchitectureCase(
            check,
            json.dumps(twin.config),
            (),
            tuple(adapters),
            gpu=self._gpu,
            seed=self._seed,
            variables=variables,
        )

    def start_up(self) -> Trial:
        """The launch as it was given."""
        twin, entries = self.files.model.shallow, self._entries()
        names = [named.name for _, named in entries]
        # One that goes by its path gets a name that no other has.
        spare = (name for name in map(adapter_name, itertools.count()) if name not in names)
        saved = (
            replace(
                self._saved(given, named, twin, 0), name=next(spare) if named.name is None else named.name
            )
            for given, named in entries
        )
        case = replace(self._case("start-up", twin, saved), model_files=self.files.model_files)
        case = with_flags(
            case, **self.command.flags | ({"enable_lora": True} if self.completes_the_command else {})
        )
        name = f"start-up on {self._gpu}, with true buffer sizes on every rank, {layout_text(case)}"
        return Trial(name, case, tuple((given,) for given, _ in entries))

    def plainer_start_ups(self, resolved: dict[str, Any]) -> Iterator[Trial]:
        """Start-ups for a command that a CPU cannot build as it is. They still show its adapters' faults."""
        trial = self.start_up()
        case = with_flags(trial.case, moe_runner_backend="triton", **dict.fromkeys(launches.OF_EXPERTS))
        if resolved.get("moe_runner_backend", "").startswith("lora"):
            case = with_flags(case, moe_runner_backend="lora_triton")
        # Unless the experts are wrapped, LoRA has nothing to do with how they run.
        plainer = [(case, "the experts on the triton runner", not holds("wrapped-experts", case))]
        if not holds("experts", case):
            plainer, case = [], trial.case
        if launches.is_quantized(case):
            plainer.append((launches.with_plain_weights(case), "unquantized weights", False))
        for other, difference, is_decisive in plainer:
            if other != trial.case:
                yield Trial(f"start-up with {difference}", other, trial.subjects, 0, difference, is_decisive)

    def _runnable_flags(self, resolved: dict[str, Any], adapters: int) -> dict[str, Any]:
        flags = {
            name: value for name, value in self.command.flags.items() if launches.RUNNABLE.fullmatch(name)
        }
        flags |= {name: resolved[name] or None for name in launches.DECIDED} | {"enable_lora": True}
        if flags["moe_runner_backend"] not in _RUNNERS_ON_A_CPU:
            is_loras_own = flags["moe_runner_backend"].startswith("lora")
            flags["moe_runner_backend"] = "lora_triton" if is_loras_own else "triton"
        # Further slots change nothing but the time that the interpreter takes.
        slots = min(flags.get("max_device_loras", math.inf), adapters + 1)
        hosted = flags.get("max_host_loras") and min(flags["max_host_loras"], 2 * slots)
        return flags | {"max_device_loras": slots, "max_host_loras": hosted}

    def _values(self, flags: dict[str, Any], view: int, image: bool) -> Trial:
        twin = self.files.model.narrow(flags.get("tp_size", 1))
        alike = dict[SavedAdapter, list[GivenAdapter]]()
        for given, named in self._entries():
            if view < len(given.carried.views):
                alike.setdefault(self._saved(given, named, twin, view), []).append(given)
        image = image and images.can_show(twin.config) and configs.takes_images(twin.config)
        checkpoint = twin.checkpoint if image else twin.without_towers
        case = replace(self._case("architecture", twin, alike), checkpoint=checkpoint, image=image)
        case = with_flags(case, **flags)
        name = f"values {_WAYS[self._way]}, {layout_text(case)}"
        name += f", further layers ({view})" if view else ""
        return Trial(
            name + (", with an image" if image else ""), case, tuple(map(tuple, alike.values())), view
        )

    def values(self, resolved: dict[str, Any], view: int) -> Iterator[Trial]:
        """First as SGLang has resolved the launch. Then ever plainer, for a twin that cannot run so on a CPU."""
        flags = self._runnable_flags(resolved, len(self._entries()))
        fewer = [
            flags
            | {name: math.gcd(flags[name], ranks) for name in launches.LAYOUT if flags.get(name)}
            # SGLang treats any number of replicas alike, and one otherwise.
            | {"pp_size": None, "dp_size": flags.get("dp_size") and min(flags["dp_size"], 2)}
            for ranks in _NEARBY_RANKS
        ]
        tried = set()
        for layout in (flags, *fewer):
            ranks = math.prod(layout.get(name) or 1 for name in ("tp_size", "pp_size", "dp_size"))
            for image in (True, False) if ranks <= MOST_SERVING_RANKS else ():
                if (trial := self._values(layout, view, image)).case not in tried:
                    tried.add(trial.case)
                    yield trial


def in_float16(trial: Trial) -> Trial:
    """The trial in float16, whose finer rounding shows a module that bfloat16's would hide."""
    return Trial(
        f"{trial.name}, in float16", with_flags(trial.case, dtype="float16"), trial.subjects, trial.view
    )


def by_other_paths(trial: Trial) -> Trial:
    """Each adapter is loaded into a running server: from its folder, and from its tensors."""
    case, paths = trial.case, tuple[Literal["late", "as-tensors"], ...](("late", "as-tensors"))
    others = [
        (index, path)
        for index, adapter in enumerate(case.adapters)
        for path in paths
        if path != adapter.loaded
    ]
    adapters = tuple(replace(case.adapters[index], loaded=path) for index, path in others)
    # A server that starts empty has to be told. An operator would list the adapters' own targets.
    named = launch_facts.named(case)
    own = {name.rpartition(".")[2] for a in adapters for name in parsed(a.config).get("target_modules") or ()}
    targets = flag(case, "lora_target_modules") or (["all"] if "all" in named or not own else sorted(own))
    case = with_flags(
        replace(case, adapters=adapters),
        lora_target_modules=targets,
        max_lora_rank=launch_facts.max_rank(case),
        max_device_loras=len(adapters) + 1,
        # Overlap loading needs a limit.
        max_host_loras=flag(case, "max_host_loras") and len(adapters) + 1,
    )
    subjects = tuple(trial.subjects[index] for index, _ in others)
    return Trial(f"values on the other paths of loading, {layout_text(case)}", case, subjects, trial.view)


def after_an_update(trial: Trial) -> Trial:
    name = f"values after a weight update, {layout_text(trial.case)}"
    return Trial(name, replace(trial.case, updated=True), trial.subjects, trial.view)
