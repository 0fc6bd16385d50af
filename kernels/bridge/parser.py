"""Reads a launch command with SGLang's own parser, since spellings and defaults change between releases."""

import argparse
import json
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from ...cases.observations import ParsedFlags
from .features import need
from .runtime import server_fields

_MERGER_HOMES = ("sglang.srt.utils.server_args_config_parser", "sglang.srt.server_args_config_parser")


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def plain(value: Any) -> Any:
    """The process that reads the answer has no SGLang to unpickle its types with."""
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def _parser() -> argparse.ArgumentParser:
    parser = _RaisingParser(add_help=False)
    need("ServerArgs", "sglang.srt.server_args").add_cli_args(parser)
    for action in parser._actions:
        # Older releases store --tp-size under its long name, and rename it later.
        names = [action.dest, *(option.lstrip("-").replace("-", "_") for option in action.option_strings)]
        action.dest = next((name for name in names if name in server_fields()), action.dest)
    return parser


def _words_for(name: str, value: Any, actions: list[argparse.Action]) -> Iterator[str]:
    own = f"--{name.replace('_', '-')}"
    named = [action for action in actions if own in action.option_strings]
    if not (action := next(iter(named or [one for one in actions if one.dest == name]), None)):
        # The parser then names it.
        yield own
        return
    flag = own if named else action.option_strings[0]
    if name == "lora_paths" and isinstance(value, dict):
        value = [f"{adapter}={path}" for adapter, path in value.items()]
    if action.nargs == 0:
        negations = [option for option in action.option_strings if option == f"--no-{flag[2:]}"]
        yield from [flag] if bool(value) == (action.const is not False) else negations
    elif value != []:
        items = value if isinstance(value, list) and action.nargs in ("*", "+") else [value]
        yield from (flag, *(item if isinstance(item, str) else json.dumps(item) for item in items))


def as_words(arguments: dict[str, Any]) -> list[str]:
    """The flags that say the same as these keyword arguments of an Engine."""
    actions = _parser()._actions
    given = {name: value for name, value in arguments.items() if value is not None}
    return [word for name, value in given.items() for word in _words_for(name, value, actions)]


def parse(words: Sequence[str]) -> ParsedFlags:
    parser = _parser()
    defaults, spellings = dict[str, Any](), dict[str, list[str]]()
    for action in parser._actions:
        if action.default is not argparse.SUPPRESS:
            defaults.setdefault(action.dest, action.default)
        spellings.setdefault(action.dest, []).extend(action.option_strings)
        # What is left in the result is then what was given.
        action.default, action.required = argparse.SUPPRESS, False
    try:
        if "--config" in words:
            words = need("ConfigArgumentMerger", *_MERGER_HOMES)(parser).merge_config_with_args(list(words))
        given = vars(parser.parse_args(words))
    except Exception as error:
        return ParsedFlags(error=str(error))
    typed = [word.partition("=")[0] for word in words]

    def as_typed(name: str) -> str:
        options = spellings.get(name) or [f"--{name.replace('_', '-')}"]
        shortened = (
            word for word in typed if len(word) > 2 and any(option.startswith(word) for option in options)
        )
        return next((word for word in typed if word in options), None) or next(shortened, options[0])

    values = {name: plain(value) for name, value in (defaults | given).items()}
    offered = next(
        (action.choices for action in parser._actions if action.dest == "lora_target_modules"), None
    )
    return ParsedFlags(values, {name: as_typed(name) for name in given}, module_names=tuple(offered or ()))
