"""A launch command: its words, and what its flags mean for a check."""

import itertools
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...cases import launches
from ...cases.inputs import BadInput
from ...cases.observations import ParsedFlags
from ..errors import CannotTest

# These say how the server is reached and watched, or how text becomes tokens. Any other flag may matter.
_CANNOT_MATTER = re.compile(
    r"host|port|\w+_port|dist_(init_addr|timeout)|node_rank|fastapi_root_path|ssl_\w+|enable_ssl_refresh"
    r"|(admin_)?api_key|\w*http2\w*|served_model_name|download_dir|revision|trust_remote_code|base_gpu_id|gpu_id_step"
    r"|log_\w+|decode_log_interval|uvicorn_\w+|crash_dump_folder|\w*metric\w*|\w*bucket\w*|enable_trace|otlp_\w+"
    r"|enable_(cache_report|request_time_stats_logging)|(soft_)?watchdog_timeout|skip_server_warmup|random_seed"
    r"|tokenizer_(path|mode|backend)|skip_tokenizer_init|\w*_template\w*|(reasoning|tool_call)_parser|tool_server"
    r"|grammar_backend|constrained_json_\w+|sampling_defaults|stream_\w+|file_storage_path"
)
# The suite reads these itself.
_READ_HERE = ("model_path", "lora_paths", "config", "json_model_override_args")
# They name files and machines that are not here, and a saved case must not give them away.
_PLACE = re.compile(r".*_(path|file|folder|dir|urls?|endpoints?|ip|socket)")


class NamedAdapter(NamedTuple):
    name: str
    path: str
    pinned: bool


def _first_flag(words: Sequence[str]) -> int:
    first = next((position for position, word in enumerate(words) if word.startswith("--")), len(words))
    return first if any("sglang" in word for word in words[:first]) else 0


def tidied(words: Sequence[str]) -> list[str]:
    """A command may come in quotes as a whole, and with the backslashes of its line ends."""
    if len(words) == 1 and " --" in words[0]:
        try:
            words = shlex.split(words[0])
        except ValueError as error:
            raise BadInput(f"cannot split the launch command into words: {error}") from None
    return [word.strip() for word in words if word.strip() not in ("", "\\")]


def without_program(words: Sequence[str]) -> list[str]:
    """People paste the whole command, from `python -m sglang.launch_server` or `sglang serve MODEL` on."""
    words = tidied(words)
    return words[_first_flag(words) :]


def _named_adapter(item: Any) -> NamedAdapter:
    if isinstance(item, dict):
        return NamedAdapter(str(item.get("lora_name")), str(item.get("lora_path")), bool(item.get("pinned")))
    parts = str(item).split("=", 1)
    return NamedAdapter(parts[0], parts[-1], False)


def as_words(changes: dict[str, Any]) -> list[str]:
    words = []
    for name, value in changes.items():
        if value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return words


@dataclass(frozen=True)
class Launch:
    words: tuple[str, ...]
    # What was given, under the pinned release's names, and how each flag was typed.
    values: dict[str, Any]
    typed: dict[str, str]
    # What --lora-target-modules accepts.
    module_names: tuple[str, ...] = ()

    @property
    def _program(self) -> tuple[str, ...]:
        return self.words[: _first_flag(self.words)]

    @property
    def model(self) -> str | None:
        after_serve = (word for before, word in itertools.pairwise(self._program) if before == "serve")
        return self.values.get("model_path") or next(after_serve, None)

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
        """Those that SGLang gets to resolve."""
        left_out = (*_READ_HERE, *(name for name in self.values if _CANNOT_MATTER.fullmatch(name)))
        kept = {name: value for name, value in self.values.items() if name not in left_out}
        drafts = {name: launches.OWN_MODEL for name in kept if name.endswith("model_path")}
        return {name: value for name, value in kept.items() if not _PLACE.fullmatch(name)} | drafts

    @property
    def variables(self) -> list[str]:
        """SGLang's own, set before the program's name."""
        return [word.partition("=")[0] for word in self._program if re.match(r"SGL(ANG)?_\w+=", word)]

    def sorted_flags(self, overridden: set[str], not_run: set[str]) -> dict[str, list[str]]:
        """As typed: those used, those that can matter and were not tested, and those that cannot."""
        lists: dict[str, list[str]] = {"used": [], "untested": [], "ignored": []}
        for name, typed in self.typed.items():
            if name in overridden or _CANNOT_MATTER.fullmatch(name):
                lists["ignored"].append(typed)
            elif name not in not_run and (name in _READ_HERE or launches.is_tested(name)):
                lists["used"].append(typed)
            else:
                lists["untested"].append(typed)
        return lists

    def with_flags(self, **changes: Any) -> list[str]:
        """The words of the command with other values. None takes a flag away."""
        gone, words, skipping = {self.typed.get(name) for name in changes}, [], False
        for word in self.words:
            skipping = word.partition("=")[0] in gone if word.startswith("--") else skipping
            if not skipping:
                words.append(word)
        return words + as_words(changes)


def read(words: Sequence[str], flags: ParsedFlags, release: str) -> Launch:
    if flags.error:
        raise BadInput(f"{release} does not accept these flags: {flags.error[:400]}")
    if missing := {"tp_size", "ep_size", "lora_backend", "max_lora_rank"} - flags.values.keys():
        raise CannotTest(f"{release} has no {min(missing)} among its flags, so the suite cannot read them")
    renamed = {older: name for name, older in launches.OLDER_NAMES.items()}
    values = {name: flags.values[name] for name in flags.given}
    if values.pop("enable_dp_attention", None):
        renamed["dp_size"] = "attn_dp_size"
    for name in launches.LAYOUT:
        if type(values.get(name)) is int and values[name] < 1:
            raise BadInput(f"{flags.given[name]} must be 1 or more")
    return Launch(
        tuple(tidied(words)),
        {renamed.get(name, name): value for name, value in values.items()},
        {renamed.get(name, name): typed for name, typed in flags.given.items()},
        flags.module_names,
    )
