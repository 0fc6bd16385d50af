"""Saved cases open, and give the same tensors, for ever."""

import codecs
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

from lora_conformance.cases import activations, adapter_files, files, model_files
from lora_conformance.cases.types import AlignmentCase, Batch, MappingCase
from lora_conformance.models.registry import sites

FORMAT_1 = Path(__file__).with_name("format1")


def tensors(case):
    if isinstance(case, AlignmentCase):
        yield "routes", activations.alignment_routes(case)
        return
    yield from model_files.checkpoint(case).items()
    for index in range(len(case.adapters)):
        yield from adapter_files.adapter_tensors(case, index).items()
    for step in (index for index, step in enumerate(case.steps) if isinstance(step, Batch)):
        yield "ids", np.stack([activations.token_ids(case, step), activations.scored_ids(case, step)])
        for site in sites(case.model):
            yield site.name, activations.site_input(case, step, site)
            if site.experts:
                routing = activations.routing(case, step, site.layer)
                yield "routes", np.hstack([routing.experts, routing.logits])
                yield "output", activations.hook_output(case, step, site)


def digest(case):
    found = hashlib.sha256()
    for name, values in tensors(case):
        found.update(f"{name}{values.shape}".encode() + (values.astype("<f8") + 0.0).tobytes())
    return found.hexdigest()[:16]


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("cases/*.json")), ids=lambda path: path.stem)
def test_a_case_of_format_1_gives_the_tensors_that_it_always_gave(path):
    """Each file is named after their digest. If this fails, mend the code and leave the file alone."""
    assert digest(files.load(path)) == path.stem


def test_a_case_survives_a_round_trip(tmp_path, pinned_case):
    for case in (pinned_case("late-shared-outer"), MappingCase(), AlignmentCase()):
        (tmp_path / "case.json").write_bytes(files.dumps(case))
        assert files.load(tmp_path / "case.json") == case


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_an_editors_habits_change_nothing(tmp_path, pinned_case, saved):
    case = pinned_case("gated-virtual")
    (tmp_path / "a case.json").write_bytes(saved(files.dumps(case)))
    assert files.load(tmp_path / "a case.json") == case


def edited(**changes):
    return lambda text: json.dumps({"format": 1, "case": json.loads(text)["case"] | changes})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:100], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "[]", "JSON object"),
        (lambda text: '{"format": 1, "findings": []}', "not a case file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        (edited(seed="one"), "$.seed"),
        (edited(colour="red"), "unknown field `colour`"),
        (edited(layout={"tp": 3}), "invalid case"),
        (edited(model={"hidden": 1 << 20, "inner": 1 << 20}), "invalid case"),
    ],
)
def test_a_damaged_case_file_gets_one_line_and_exit_2(tmp_path, pinned_case, one_line_error, damage, cause):
    (tmp_path / "case.json").write_text(damage(files.dumps(pinned_case("gated-virtual")).decode()))
    code, line = one_line_error("replay", "case.json")
    assert (code, cause in line) == (2, True), line
