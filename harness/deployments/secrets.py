"""Hides keys, tokens and passwords as a command or a file is read, so that nothing later can give one away."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
_SECRET = re.compile(r"pass(word|wd|phrase)|secret|credential|api_?key|(^|_)(pass|pwd|auth|authorization)$")
# These also end the names of counts and switches, such as --kt-max-deferred-experts-per-token.
_SECRET_IF_TEXT = re.compile(r"(key|key_id|token|cookie|signature|(^|_)(pat|sas|dsn|sk|ak))$")
_COUNT_OR_SWITCH = re.compile(r"-?\d{0,5}|true|false", re.IGNORECASE)
# They are handed to another program, which may call its secrets anything.
_FOR_ANOTHER_PROGRAM = re.compile(r"extra_config|headers$|storage_options")
_IN_A_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=[?&;])([\w.-]+=)[^&;\s]+")
_ASSIGNMENT = re.compile(r"((?:-e|--env=)?)([\w.-]+)=(.*)", re.DOTALL)
# A variable may have any name. Its value is shown only if it is a path, a URL, a list of numbers or a short word.
_PLAIN_VALUE = re.compile(r"[/.~$].*|\w+://.*|[\d,.:]+|[\w.,:^=+-]{0,12}|\w+:\w+(,\w+:\w+)*")


def _words_of(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name.strip("-")).lower()


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return False
    is_text = isinstance(value, str) and not _COUNT_OR_SWITCH.fullmatch(value)
    return bool(_SECRET.search(_words_of(name)) or (is_text and _SECRET_IF_TEXT.search(_words_of(name))))


def _in_text(text: str, name: str, every_text: bool) -> str:
    if not text.lstrip().startswith(("{", "[")):
        return _IN_A_URL.sub(lambda found: (found[1] or "") + HIDDEN, text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        # Nothing says where a secret in it would begin and end.
        return HIDDEN if every_text or re.search(f"{_SECRET.pattern}|key|token", text.lower()) else text
    cleaned = hidden(document, name, every_text)
    return text if cleaned == document else json.dumps(cleaned)


def hidden(value: Any, name: str = "", every_text: bool = False) -> Any:
    """The value of a flag or a setting of that name, or a whole JSON document."""
    every_text = every_text or bool(_FOR_ANOTHER_PROGRAM.search(_words_of(name)))
    if isinstance(value, dict):
        is_all_secret = every_text or _is_secret(name, value)
        return {key: hidden(item, str(key), is_all_secret) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, name, every_text) for item in value]
    if _is_secret(name, value):
        return HIDDEN
    if isinstance(value, str):
        is_document = value.lstrip().startswith(("{", "["))
        return HIDDEN if every_text and not is_document else _in_text(value, name, every_text)
    return value


def _assignment(word: str, flag: str) -> str:
    """Hides the word's value, if the word gives a flag or a variable a secret."""
    if not (assigned := _ASSIGNMENT.fullmatch(word)):
        return word
    option, name, value = assigned.groups()
    is_a_variable = name.isupper() and not name.startswith("-") and flag in ("", "-e", "--env")
    return f"{option}{name}={HIDDEN if is_a_variable and not _PLAIN_VALUE.fullmatch(value) else hidden(value, name)}"


def hidden_in_words(words: Sequence[str]) -> list[str]:
    """Hides the secrets of a command line."""
    shown, names_adapters = [], False
    for before, word in itertools.pairwise(["", *words]):
        flag = before if re.fullmatch(r"-[\w-]+", before) else ""
        if word.startswith("--"):
            names_adapters = word.startswith("--lora-p")
            shown.append(_assignment(word, ""))
        else:
            # There, NAME=PATH is no variable.
            shown.append(hidden(word if names_adapters else _assignment(word, flag), flag))
    return shown
