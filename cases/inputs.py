"""Reads the text files that users hand over."""

import json
import tomllib
from pathlib import Path
from typing import Any


class BadInput(Exception):
    """The user gave something unusable. The message is one line that names the cause."""


def _read(path: Path, what: str, limit: int, encoding: str | None = None) -> Any:
    """Returns text if there is an encoding, and bytes otherwise."""
    try:
        with path.open("r" if encoding else "rb", encoding=encoding) as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"the {what} {path} is not UTF-8 text; save it as UTF-8") from None
    if len(content) > limit:
        raise BadInput(f"the {what} {path} is larger than the limit of {limit >> 20} MiB")
    if not content.strip():
        raise BadInput(f"the {what} {path} is empty")
    return content


def read_text(path: Path, what: str, limit: int) -> str:
    return str(_read(path, what, limit, "utf-8-sig"))


def read_json(path: Path, what: str, limit: int = 16 << 20) -> dict[str, Any]:
    try:
        document = json.loads(_read(path, what, limit))
    except UnicodeDecodeError:
        raise BadInput(f"the {what} {path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the {what} {path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise BadInput(f"the {what} {path} does not hold a JSON object")
    return document


def read_toml(path: Path, what: str, limit: int = 16 << 20) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, what, limit))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the {what} {path} is not valid TOML: {error}") from None
