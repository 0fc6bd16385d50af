"""Saved cases open, and give the same tensors, for ever."""

import codecs
import hashlib
import json
from pathlib import Path

import ci_cases
import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from lora_conformance.cases import activations, adapter_files, events, files, images, launches, model_files
from lora_conformance.cases.types import (
    AlignmentCase,
    ArchitectureCase,
    Batch,
    EngineCase,
    Generate,
)
from lora_conformance.harness.search import architectures
from lora_conformance.models.registry import sites
from lora_conformance.strategies import hardware, kernels
from lora_conformance.strategies.architectures import start_up_recipes, twin_recipes

FORMAT_1 = Path(__file__).with_name("format1")


def engine_tensors(case):
    for updates in range(events.updates_before(case, len(case.steps)) + 1):
        yield from model_files.checkpoint(events.with_weights(case, updates)).items()
    for index in range(len(case.adapters)):
        yield from adapter_files.adapter_tensors(case, index, stored=True).items()
    for call in events.whole_history(case):
        if isinstance(call, Generate):
            yield from (("ids", np.array(events.token_ids(case, prompt))) for prompt in call.prompts)


def architecture_tensors(case):
    yield from launches.values_of(case.seed, case.checkpoint)
    for index, adapter in enumerate(case.adapters):
        yield from launches.adapter_values(case, index).items()
        if adapter.other_file:
            yield from launches.values_of(case.seed, adapter.other_file.tensors)
    for asker in launches.askers(case):
        yield "ids", np.array(launches.prompts(case, asker))
    if case.image:
        yield from images.inputs(launches.parsed(case.config), case.seed).items()


def serving_tensors(case):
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


TENSORS = {
    AlignmentCase: lambda case: [("routes", activations.alignment_routes(case))],
    ArchitectureCase: architecture_tensors,
    EngineCase: engine_tensors,
}


def digest(case):
    found = hashlib.sha256()
    for name, values in TENSORS.get(type(case), serving_tensors)(case):
        found.update(f"{name}{values.shape}".encode() + (values.astype("<f8") + 0.0).tobytes())
    return found.hexdigest()[:16]


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("cases/*.json")), ids=lambda path: path.stem)
def test_a_case_of_format_1_gives_the_tensors_that_it_always_gave(path):
    """Each file is named after their digest. If this fails, mend the code and leave the file alone."""
    assert digest(files.load(path)) == path.stem


def saved_and_loaded(case, folder):
    (folder / "case.json").write_bytes(files.dumps(case))
    return files.load(folder / "case.json")


@pytest.mark.parametrize("name", [name for name, _ in ci_cases.by_property(0)])
def test_every_strategys_cases_survive_saving_and_loading(tmp_path, name):
    cases = list(dict(ci_cases.by_property(seed=26, scale=0.1))[name])
    assert cases
    assert [saved_and_loaded(case, tmp_path) for case in cases] == cases


def on_a_model(recipes):
    return recipes.map(lambda recipe: architectures.case_of("Qwen3MoeForCausalLM", recipe))


# Those that need a target or a GPU, and so are not among the cases above.
OTHER_STRATEGIES = {
    "twins": on_a_model(twin_recipes()),
    "start-ups": on_a_model(start_up_recipes()),
    "CUDA aligners": kernels.alignment_cases(cuda=True),
    "production sizes": st.booleans().flatmap(lambda virtual: kernels.production_cases("Kimi-K2.5", virtual)),
    "far tokens": hardware.far_token_cases(),
    "far experts": hardware.far_expert_cases(),
}


@pytest.mark.parametrize("name", OTHER_STRATEGIES)
@seed(26)
@settings(max_examples=8, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_so_do_those_of_architectures_and_of_gpus(tmp_path, name, data):
    case = data.draw(OTHER_STRATEGIES[name])
    assert saved_and_loaded(case, tmp_path) == case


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
    assert code == 2, line
    assert cause in line
