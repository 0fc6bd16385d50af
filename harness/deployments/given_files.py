"""A user's model and adapters, as twins can stand for them."""

from dataclasses import dataclass

from ...cases.inputs import BadInput
from ...models.derived import configs, generated, settings
from ...models.derived.adapters import Carried, Unfit
from ...models.derived.twins import Derived
from ...models.family import Config
from ...models.published import WEIGHT_FORMATS, CannotBuild, PublishedConfig
from ...models.registry import hf_config
from ..errors import CannotTest
from ..evaluate import Evaluator
from . import model_config, secrets
from .adapter_folder import AdapterFolder, OtherWeights, other_weights
from .command import Command

_DEFAULT_RANK = 16


@dataclass(frozen=True)
class GivenAdapter:
    name: str
    carried: Carried
    # None for a generated one.
    folder: AdapterFolder | None = None
    others: OtherWeights | None = None


@dataclass(frozen=True)
class GivenFiles:
    model: Derived
    adapters: list[GivenAdapter]
    # What the files have that no trial covers.
    untested: list[str]
    model_files: tuple[tuple[str, str], ...] = ()


def _overridden(config: Config, overrides: Config, judge: Evaluator) -> Config:
    """Releases differ in what they make of a section that the config has already."""
    if any(
        isinstance(value, dict) and key in (*config, "rope_scaling", "rope_parameters")
        for key, value in overrides.items()
    ):
        return judge.overridden(configs.without_code(config), overrides)
    return config | overrides


def _known_config(given: PublishedConfig, config: Config) -> tuple[Config, list[str]]:
    """For a class that transformers lacks, its language model or its described family stands in."""
    name, text = configs.architecture_of(config), configs.text_of(config)
    if configs.is_known(name):
        return config, []
    if not configs.is_known(configs.architecture_of(text)):
        described = model_config.read(str(given.path))
        text = hf_config(described.model, described.dtype)
    shared = {key: config[key] for key in ("dtype", "torch_dtype", *WEIGHT_FORMATS) if config.get(key)}
    return text | shared, [f"the class {name[:80]}, for which {configs.architecture_of(text)} stood in"]


def _generated(model: Derived, command: Command) -> list[GivenAdapter]:
    """Two adapters of different ranks, on the modules that the flags name and that SGLang has a name for."""
    asked = command.values.get("lora_target_modules")
    kinds = (generated.ATTENTION, generated.MLP, *((generated.VOCABULARY,) if asked else ()))
    usual = [
        name for name in generated.names_in(model.shallow) if any(kind.fullmatch(name) for kind in kinds)
    ]
    listed = asked if asked and "all" not in asked else command.module_names or usual
    names = set(generated.named_by(listed, usual)) - generated.turned_down_by_peft(model.shallow)
    if not names and asked and "all" not in asked:
        raise BadInput(
            f"this model has none of the modules that --lora-target-modules names: {' '.join(asked)}"
        )
    rank = min(max(command.values.get("max_lora_rank") or _DEFAULT_RANK, 1), generated.LARGEST_RANK)
    experts = "shared-outer" if command.values.get("experts_shared_outer_loras") else "numbered"
    return [
        GivenAdapter(
            f"generated, rank {r}",
            Carried(
                model,
                *generated.adapter(model.shallow, names or usual, experts, {"r": r, "lora_alpha": rank}),
            ),
        )
        for r in dict.fromkeys((rank, (rank + 1) // 2))
    ]


def carried(model: Derived, folder: AdapterFolder) -> Carried:
    vocab = configs.text_of(model.config).get("vocab_size") or 0
    try:
        return Carried(model, folder.config, folder.shapes, any(n >= vocab for n in folder.added_tokens))
    except Unfit as reason:
        raise BadInput(f"the adapter {folder.path} {reason}") from None


def _given(model: Derived, folder: AdapterFolder, judge: Evaluator) -> GivenAdapter:
    on_the_model = carried(model, folder)
    others = other_weights(folder, judge.weight_files(folder.path))
    return GivenAdapter(str(folder.path), on_the_model, folder, others)


def model_of(given: PublishedConfig, overrides: Config) -> Derived:
    """With no SGLang at hand to say how it merges them, overrides are merged section by section."""
    try:
        config, _ = _known_config(given, configs.merged(secrets.hidden(given.outer), overrides))
        return Derived(configs.completed(config))
    except CannotBuild as error:
        raise CannotTest(f"the suite cannot build {given.path}: {error}") from None


def read(
    given: PublishedConfig, folders: list[AdapterFolder], command: Command, judge: Evaluator
) -> GivenFiles:
    try:
        config, untested = _known_config(
            given, _overridden(secrets.hidden(given.outer), command.config_overrides, judge)
        )
        model = Derived(configs.completed(config), command.values.get("pp_size", 1))
        adapters = [_given(model, folder, judge) for folder in folders] or _generated(model, command)
    except CannotBuild as error:
        raise CannotTest(f"the suite cannot build {given.path}: {error}") from None
    unknown = sorted({name[:60] for folder in folders for name in settings.unknown(folder.config)})
    untested += [f"the adapter's setting {name}" for name in unknown]
    return GivenFiles(model, adapters, untested, model_config.format_files(given))
