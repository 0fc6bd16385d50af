"""A reproduction that starts `sglang.Engine` on a tiny model, and compares its logprobs with transformers'."""

import copy
from collections.abc import Collection

from ...cases import server_flags
from ...cases.adapter_files import adapter_name
from ...cases.deployment import Deployment
from ...cases.server_flags import Flags
from ...models.derived import anatomy, configs
from ...models.family import Config
from ...models.published import CannotBuild, unquantized
from . import adapters, source, template
from .calls import Calls

_TOLERANCES = {"float32": 0.05, "float16": 0.05, "bfloat16": 0.3}


def _telling_fields(config: Config) -> Config:
    """The config, without the fields that transformers would fill in by itself."""
    short, whole = copy.deepcopy(config), configs.as_object(config).to_dict()

    def is_the_same() -> bool:
        try:
            return bool(configs.as_object(short).to_dict() == whole)
        except CannotBuild:
            return False

    for section in (*(value for key, value in short.items() if key.endswith("_config") and value), short):
        for key in [key for key in section if key != "architectures"]:
            value = section.pop(key)
            if not is_the_same():
                section[key] = value
    return {
        key: value for key, value in short.items() if key not in ("architectures", "dtype", "torch_dtype")
    }


def _unsaved(config: Config) -> Config:
    """What published configs have, and transformers writes under another name."""
    name, saved = configs.architecture_of(config), configs.as_object(config).to_dict()
    fields = {key: value for key, value in _telling_fields(config).items() if key not in saved}
    return fields | ({} if configs.model_class(name).__name__ == name else {"architectures": [name]})


def _flags(deployment: Deployment, of_the_case: Flags, fields: Collection[str]) -> list[str]:
    # Said in any case, since `lora-conformance python` would turn the overlap scheduler off.
    flags = deployment.flags | {
        "disable_overlap_schedule": deployment.flags.get("disable_overlap_schedule", False)
    }
    left_out = {name: value for name, value in of_the_case.items() if name not in flags}
    if flags.get("tokenizer_worker_num", 1) > 1:
        left_out["tokenizer_worker_num"] = flags.pop("tokenizer_worker_num")
    lines = source.assignment(
        "FLAGS", server_flags.spelled(flags, fields) | deployment.lora_paths(adapter_name)
    )
    note = f"The case's server also has these, which this engine does without: {source.literal(left_out)}"
    return [*source.comment(note), *lines] if left_out else lines


def text(
    deployment: Deployment, calls: Calls, of_the_case: Flags, fields: Collection[str], heading: list[str]
) -> str:
    """`fields` are those of the target's ServerArgs. Any flag `of_the_case` that the engine is not given is named."""
    config = unquantized(deployment.config)
    model, kind = anatomy.of(config), configs.model_class(configs.architecture_of(config))
    folders = {adapter_name(i): deployment.adapter_folder(i, None) for i in range(len(deployment.adapters))}
    by_peft = any(adapters.needs_peft(model, adapters.outline_of(folder)) for folder in folders.values())
    functions = [
        "\n".join(adapters.function(model, name, folder, not by_peft)) for name, folder in folders.items()
    ]
    constants = source.constants(
        CONFIG=_telling_fields(config),
        PUBLISHED_FIELDS=_unsaved(config),
        ENVIRONMENT={name: value for name, value in deployment.variables.items() if value is not None},
        LAST_TOKEN=min(configs.text_of(config)["vocab_size"] // 2, 128),
        TOLERANCE=_TOLERANCES[deployment.flags["dtype"]],
    )
    definitions = {
        "MODEL_CLASS": [f"MODEL_CLASS = transformers.{kind.__name__}"],
        "FLAGS": _flags(deployment, of_the_case, fields),
        "adapter_a": ["\n\n\n".join(functions)],
        "ADAPTERS": source.filled("ADAPTERS = {", (f'"{name}": adapter_{name}' for name in folders), "}"),
        "REFERENCE": [f"REFERENCE = {'peft_model' if by_peft else 'merged_model'}"],
        "make_calls": ["def make_calls(engine):", *(f"    {line}" for line in list(calls) or ["pass"])],
    }
    return template.filled("engine", heading, constants | definitions)
