"""Any architecture's config, complete, as both transformers and SGLang read it."""

import contextlib
import copy
import functools
import json
import logging
import re
import tomllib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..family import Config
from ..published import CannotBuild, unquantized

_CORRECTIONS = tomllib.loads(Path(__file__).with_name("corrections.toml").read_text())
# Code to run, and what only a trainer reads.
_LEFT_OUT = re.compile(
    r"auto_map|transformers_version|_name_or_path|id2label|label2id|output_(attentions|hidden_states)"
    r"|return_dict|chunk_size_feed_forward|problem_type|is_encoder_decoder"
)


@contextlib.contextmanager
def asking_transformers(what: str) -> Iterator[None]:
    """Keeps it quiet. Whatever it raises means that it cannot do `what` with this config."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except CannotBuild:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:240]
        raise CannotBuild(f"transformers cannot {what}: {type(error).__name__}: {reason}") from error
    finally:
        logging.disable(before)


def _plain(name: str) -> str:
    """The two projects differ in capitals and underscores."""
    return name.lower().replace("_", "")


@functools.cache
def _class_names() -> dict[str, str]:
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    return {_plain(name): name for table in tables for name in table.values()}


def is_known(architecture: str) -> bool:
    """Whether transformers has it, as a model that generates text."""
    return _plain(architecture) in _class_names()


def model_class(architecture: str) -> Any:
    if not is_known(architecture):
        raise CannotBuild(f"transformers has no {architecture[:80]} that generates text")
    with asking_transformers(f"import {architecture}"):
        return getattr(transformers, _class_names()[_plain(architecture)])


def architecture_of(config: Config) -> str:
    listed = config.get("architectures")
    if isinstance(listed, list) and listed:
        return str(listed[0])
    kind = str(config.get("model_type"))
    return str(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, kind))


def text_of(config: Config) -> Config:
    """The part that is about the language model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def as_object(config: Config) -> Any:
    kind = model_class(architecture_of(config)).config_class
    with asking_transformers("read the config"):
        return kind(**copy.deepcopy(unquantized(config)))


def merged(lower: Config, upper: Config) -> Config:
    both = {key for key in upper if isinstance(upper[key], dict) and isinstance(lower.get(key), dict)}
    return lower | upper | {key: merged(lower[key], upper[key]) for key in both}


def corrections(table: str, kind: object) -> Config:
    rows = [row for row in _CORRECTIONS[table] if kind in row["for"]]
    return functools.reduce(merged, (copy.deepcopy(row["set"]) for row in rows), {})


def without_code(config: Config) -> Config:
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not _LEFT_OUT.fullmatch(key)
    }


def completed(given: Config) -> Config:
    """Writes out every default, since SGLang has config classes and defaults of its own."""
    given = without_code(given) | {"architectures": [architecture_of(given)]}
    given = merged(
        corrections("sections", model_class(architecture_of(given)).config_class.model_type), given
    )
    written = without_code(json.loads(json.dumps(as_object(given).to_dict(), default=str)))
    config = merged(merged(written, given), {"model_type": given.get("model_type") or written["model_type"]})
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for name, value in corrections("missing", section.get("model_type")).items():
            if section.get(name) is None:
                section[name] = section.get(value[1:]) if str(value).startswith("=") else value
    return config


def default(architecture: str) -> Config:
    """transformers' defaults, which are mostly those of a published model."""
    kind = model_class(architecture).config_class.model_type
    return completed(corrections("default", kind) | {"architectures": [architecture]})


def takes_images(config: Config) -> bool:
    """Whether the model takes an image in a form that the suite can make."""
    return not corrections("checkpoint", config.get("model_type")).get("text_only")


def for_twin(config: Config) -> Config:
    """Takes out what keeps the two base models from agreeing, and has no bearing on LoRA."""
    config = copy.deepcopy(config)
    text = text_of(config)
    text.update(corrections("twin", text.get("model_type")))
    # Triton's interpreter cannot run SGLang's kernel for these.
    text.update({name: None for name in text if name.endswith("logit_softcapping") and text[name]})
    return config
