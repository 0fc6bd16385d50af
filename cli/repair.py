"""Write an adapter's update in the form that SGLang reads rightly."""

import argparse
from pathlib import Path

from ..cases.wording import listed
from ..harness import errors
from ..harness.deployments import adapter_folder, model_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="an adapter's folder, or its Hugging Face id")
    parser.add_argument("out", metavar="OUT", type=Path, help="a folder that does not exist yet")
    about = "the base model: a config.json, a folder that holds one, or a Hugging Face id"
    parser.add_argument("--model", required=True, help=about)


def execute(arguments: argparse.Namespace) -> int:
    given, config = Path(arguments.adapter), model_config.published(arguments.model)
    folder = adapter_folder.read(given) if given.exists() else adapter_folder.as_named(arguments.adapter)
    # Imported here because they bring in torch, transformers and PEFT.
    from ..harness.adapters import repair
    from ..harness.adapters.update import AdapterUpdate
    from ..harness.deployments import given_files
    from ..models.derived import settings

    repair.require_free(arguments.out)
    update = AdapterUpdate(given_files.model_of(config, {}), folder)
    plain = update.plain()
    compared, written = repair.write(update, plain, arguments.out), plain.config
    notes = [
        f"r={written['r']} lora_alpha={written['lora_alpha']:g}, in {plain.dtype}",
        f"target_modules: {' '.join(written['target_modules'])}",
        f"read back: the update of each of {compared.matrices:,} matrices is equal to the original's "
        f"(largest relative difference {compared.largest_difference:.0e})",
    ]
    if plain.shared_outer:
        notes.append(
            "it is still shared-outer: a server that loads it late needs --experts-shared-outer-loras"
        )
    if unknown := settings.unknown(folder.config):
        notes.append(f"left out, since this PEFT ignores them too: the settings {listed(unknown)}")
    errors.say(f"wrote {arguments.out}", *notes)
    return errors.CONFORMS
