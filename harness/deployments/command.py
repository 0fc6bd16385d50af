"""A launch command: what its flags and its variables mean for a check."""

import dataclasses
import json
import re
import shlex
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...cases import launches, server_flags
from ...cases.inputs import BadInput
from ...cases.observations import ParsedFlags
from ..errors import CannotTest
from . import secrets
from .pasted import Pasted

# These need files, addresses and packages of the server's own machine, so SGLang is not given them here.
_OF_ITS_MACHINE = re.compile(
    r"host|port|\w+_port|dist_init_addr|fastapi_root_path|ssl_\w+|enable_ssl_refresh|(admin_)?api_key|\w*http2\w*"
    r"|download_dir|trust_remote_code|crash_dump_folder|log_requests_target|export_metrics\w*|enable_trace|otlp_\w+"
    r"|tokenizer_(path|mode|backend)|\w*_template\w*|tool_server|file_storage_path"
)
# These say how the server is watched, or how text becomes tokens. SGLang validates them, and they change no logprob.
_ONLY_VALIDATED = re.compile(
    r"dist_timeout|node_rank|served_model_name|base_gpu_id|gpu_id_step|log_\w+|decode_log_interval|uvicorn_\w+"
    r"|\w*metric\w*|\w*bucket\w*|enable_(cache_report|request_time_stats_logging)|(soft_)?watchdog_timeout"
    r"|skip_(server_warmup|tokenizer_init)|random_seed|(reasoning|tool_call)_parser|grammar_backend"
    r"|constrained_json_\w+|sampling_defaults|stream_\w+"
)
_READ_HERE = (
    "model_path",
    "revision",
    "lora_paths",
    "config",
    "json_model_override_args",
    "enable_dp_attention",
)
# They name files and machines that are not here, and a saved case must not give them away.
_PLACE = re.compile(r".*_(path|file|folder|dir|urls?|endpoints?|ip|addr|socket)")
_VARIABLE_THAT_CANNOT_MATTER = re.compile(
    r"(HF|HUGGING_?FACE|NCCL|GLOO|OMP|MKL|PYTHON|LD|MASTER|TOKENIZERS)\w*|\w*(VISIBLE_DEVICES|PROXY|PATH|HOME|DIR)"
)


class NamedAdapter(NamedTuple):
    # None if it goes by its path.
    name: str | None
    path: str
    pinned: bool

    @property
    def as_value(self) -> str:
        """As a value of --lora-paths, under the name that it has now."""
        name = self.name or self.path
        fields = {"lora_name": name, "lora_path": self.path, "pinned": True}
        return json.dumps(fields) if self.pinned else f"{name}={self.path}"


def _named_adapter(item: Any) -> NamedAdapter:
    if not isinstance(item, dict):
        *name, path = str(item).split("=", 1)
        return NamedAdapter(name[0] if name else None, path, False)
    if not item.keys() >= {"lora_name", "lora_path"}:
        raise BadInput("in --lora-paths, each JSON object needs a lora_name and a lora_path")
    return NamedAdapter(str(item["lora_name"]), str(item["lora_path"]), bool(item.get("pinned")))


@dataclass(frozen=True)
class Command:
    pasted: Pasted = field(default_factory=Pasted)
    # What was given, under the pinned release's names, and how each flag was typed.
    values: dict[str, Any] = field(default_factory=dict)
    typed: dict[str, str] = field(default_factory=dict)
    # What --lora-target-modules accepts.
    module_names: tuple[str, ...] = ()
    # Of the target's ServerArgs.
    fields: frozenset[str] = frozenset()

    @property
    def text(self) -> str:
        return shlex.join((*self.pasted.program, *self.pasted.flags))

    @property
    def model(self) -> str | None:
        return self.values.get("model_path") or self.pasted.served_model

    @property
    def adapters(self) -> list[NamedAdapter]:
        return [_named_adapter(item) for item in self.values.get("lora_paths") or ()]

    @property
    def config_overrides(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.values.get("json_model_override_args") or "{}"))
        except (ValueError, TypeError):
            raise BadInput(f"{self.typed['json_model_override_args']} needs a JSON object") from None

    @property
    def flags(self) -> dict[str, Any]:
        """The flags that SGLang gets to resolve."""
        kept = {
            name: launches.OWN_MODEL if name.endswith("model_path") else value
            for name, value in self.values.items()
            if name not in _READ_HERE and not _OF_ITS_MACHINE.fullmatch(name) and value != secrets.HIDDEN
            if name.endswith("model_path") or not _PLACE.fullmatch(name)
        }
        # A model is served under its path. Only a colon in that matters to SGLang.
        colon = re.fullmatch(r"(?:[^:]*/)?([^:/]*:(?!//)[^/]*).*", self.model or "")
        return ({"served_model_name": colon[1]} if colon else {}) | kept

    @property
    def variables(self) -> dict[str, str]:
        """The variables that SGLang is started with."""
        return {
            name: value for name, value in self.pasted.variables.items() if launches.is_switch(name, value)
        }

    @property
    def untested_variables(self) -> list[str]:
        return [
            f"what {name} does on a GPU" if name in self.variables else name
            for name, value in self.pasted.variables.items()
            if value != secrets.HIDDEN and not _VARIABLE_THAT_CANNOT_MATTER.fullmatch(name)
        ]

    def sorted_flags(self, overridden: set[str], run: set[str]) -> dict[str, list[str]]:
        """The flags as typed: those used, those that can matter and were not tested, and those that cannot."""
        lists: dict[str, list[str]] = {"used": [], "untested": [], "ignored": []}
        for name, typed in self.typed.items():
            if name in overridden or _OF_ITS_MACHINE.fullmatch(name) or _ONLY_VALIDATED.fullmatch(name):
                lists["ignored"].append(typed)
            else:
                lists["used" if name in run or name in _READ_HERE else "untested"].append(typed)
        return lists

    def as_words(self, changes: dict[str, Any]) -> list[str]:
        words = []
        for name, value in server_flags.spelled(changes, self.fields).items():
            if value is not None:
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += [f"--{name.replace('_', '-')}", *map(str, values)]
        return words

    def changes_from(self, earlier: "Command") -> dict[str, Any]:
        """As keyword arguments of the target's Engine. None takes one away."""
        names = sorted(
            name
            for name in (*self.values, *earlier.values)
            if self.values.get(name) != earlier.values.get(name)
        )
        return server_flags.spelled({name: self.values.get(name) for name in names}, self.fields)

    def with_flags(self, **changes: Any) -> Pasted:
        """The command with other values. None takes a flag away."""
        gone, words, skipping = {self.typed.get(name) for name in changes}, [], False
        for word in self.pasted.flags:
            skipping = word.partition("=")[0] in gone if word.startswith("--") else skipping
            if not skipping:
                words.append(word)
        return dataclasses.replace(self.pasted, flags=(*words, *self.as_words(changes)))


def _in_full(pasted: Pasted, flags: ParsedFlags) -> Pasted:
    """Only SGLang's parser knows that `--api` is short for `--api-key`."""
    whole = {typed: f"--{name}" for name, typed in flags.given.items()}
    parts = [word.partition("=") for word in pasted.flags]
    cleaned = secrets.hidden_in_words([whole.get(head, head) + sign + rest for head, sign, rest in parts])
    words = (
        head + sign + word.partition("=")[2] if head in whole else word
        for (head, sign, _), word in zip(parts, cleaned, strict=True)
    )
    return dataclasses.replace(pasted, flags=tuple(words))


def _complaint(error: str, pasted: Pasted) -> str:
    """The parser's error, naming unknown flags alone: any other word may be a misspelt flag's secret."""
    heading, _, rest = error.partition("unrecognized arguments: ")
    if rest:
        unknown = [word.partition("=")[0] for word in rest.split() if word.startswith("--")]
        return f"{heading}unrecognized arguments: {' '.join(unknown) or 'a word that belongs to no flag'}"
    # YAML's errors quote the file's line.
    lines = [
        line for line in error.splitlines() if "--config" not in pasted.flags or not line.startswith("   ")
    ]
    return " ".join(secrets.hidden_in_words(" ".join(lines).split()))[:400]


def read(pasted: Pasted, flags: ParsedFlags, release: str) -> Command:
    if flags.error:
        raise BadInput(f"{release} does not accept these flags: {_complaint(flags.error, pasted)}")
    if missing := {"tp_size", "ep_size", "lora_backend", "max_lora_rank"} - flags.values.keys():
        raise CannotTest(f"{release} has no {min(missing)} among its flags, so the suite cannot read them")
    # A file under --config brings values that the command's words did not have.
    values = {name: secrets.hidden(flags.values[name], name) for name in flags.given}
    for name in launches.LAYOUT:
        if type(values.get(name)) is int and values[name] < 1:
            raise BadInput(f"{flags.given[name]} must be 1 or more")
    renamed = server_flags.pinned_names(values)
    values.pop("enable_dp_attention", None)
    return Command(
        _in_full(pasted, flags),
        {renamed.get(name, name): value for name, value in values.items()},
        {renamed.get(name, name): typed for name, typed in flags.given.items()},
        flags.module_names,
        frozenset(flags.values),
    )
