"""Case files."""

import hashlib
import json
from pathlib import Path

import msgspec

from .inputs import BadInput, read_json
from .types import Case
from .validity import problem

FORMAT = 1
LARGEST_FILE = 16 << 20


def case_id(case: Case) -> str:
    return hashlib.sha256(msgspec.json.encode(case)).hexdigest()[:10]


def dumps(case: Case) -> bytes:
    """Writes every field, so that no later change of a default can change what a file means."""
    return msgspec.json.format(msgspec.json.encode({"format": FORMAT, "case": case}), indent=1) + b"\n"


def as_one_line(case: Case) -> str:
    return json.dumps({"format": FORMAT, "case": msgspec.to_builtins(case)})


def load(path: Path) -> Case:
    document = read_json(path, "case file", LARGEST_FILE)
    if "case" not in document or type(document.get("format")) is not int:
        raise BadInput(f'{path} is not a case file: it needs a "format" number and a "case"')
    if document["format"] != FORMAT:
        raise BadInput(f"{path} has format {document['format']}, and this version reads format {FORMAT}")
    try:
        case: Case = msgspec.convert(document["case"], Case)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is a damaged case file: {error}") from None
    if reason := problem(case):
        raise BadInput(f"{path} holds an invalid case: {reason}")
    return case
