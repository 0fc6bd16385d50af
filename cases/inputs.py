"""Reads the text files that users hand over, as their editors saved them."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any


class BadInput(Exception):
    """The user gave something unusable. The message is one line that names the cause."""


def read_text(path: Path, what: str, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > limit:
        raise BadInput(f"the {what} {path} is larger than the limit of {limit >> 20} MiB")
    if not data.strip():
        raise BadInput(f"the {what} {path} is empty")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"the {what} {path} is not UTF-8 text") from None


def read_json(path: Path, what: str, limit: int = 16 << 20) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, what, limit))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the {what} {path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise BadInput(f"the {what} {path} does not hold a JSON object")
    return document


def read_toml(path: Path, what: str, limit: int = 16 << 20) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, what, limit).replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the {what} {path} is not valid TOML: {error}") from None
