"""A recipe says how to adapt and launch a model, whatever its architecture."""

from typing import Any, Literal

from .types import Frozen

# usual: attention and MLPs. some: any subset of those, of the embeddings and of the LM head. any: of all modules.
Modules = Literal["attention", "usual", "usual-and-vocabulary", "some", "any"]


class AdapterRecipe(Frozen, frozen=True):
    modules: Modules = "usual"
    # Picks the subset.
    choice: int = 0
    rank: int = 8
    # numbered: a pair for each expert, as PEFT wrote it while each was a module. peft: as PEFT writes it today.
    experts: Literal["numbered", "peft", "shared-outer", "none"] = "numbered"
    # Further arguments of PEFT's LoraConfig.
    settings: tuple[tuple[str, Any], ...] = ()
    loaded: Literal["at-start-up", "late", "as-tensors"] = "at-start-up"
    # The modules' last names, in place of `modules`.
    names: tuple[str, ...] = ()


class Recipe(Frozen, frozen=True):
    check: Literal["architecture", "start-up"] = "architecture"
    adapters: tuple[AdapterRecipe, ...] = (AdapterRecipe(),)
    tp: int = 1
    # The experts are shared out among the ranks, if there are experts.
    ep: bool = False
    backend: str = "torch_native"
    dtype: str = "float16"
    # The server's flags name all modules, whatever the adapters list.
    all_targets: bool = False
    # Changes whether the LM head is the embedding table.
    flips_tie: bool = False
    # Shown if the model takes one.
    image: bool = True
    gpu: str = "H100"
    # SGLang picks the MoE runner for the card.
    automatic_runner: bool = False
    # For a start-up: the method that --quantization names, and the text of the checkpoint's quantization_config.
    quantization: str | None = None
    quantization_config: str | None = None
    # What else each adapter's folder holds: a key of `EDITS` in `harness/search/adapter_folders.py`.
    folder: str | None = None
    seed: int = 0
