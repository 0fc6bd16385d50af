"""Reads the key of a tensor in any model's or adapter's file."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ..cases.types import SavedTensor

_LAYER = re.compile(r"(.*?\b(?:layers|blocks|h|layer)\.)(\d+)(\..*|$)")
_EXPERT = re.compile(r"(?<=\bexperts\.)\d+(?=\.)")
_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.(?!bias)\w+)?(?:(?<!\.weight)\.weight)?")
# Towers and draft heads reuse the decoder's names.
_ELSEWHERE = re.compile(r"vis(ual|ion)|audio|\bmtp\b|projector")


class InLayer(NamedTuple):
    before: str
    number: int
    after: str

    def moved_to(self, number: int) -> str:
        return f"{self.before}{number}{self.after}"


class LoraKey(NamedTuple):
    module: str
    side: str


def layer_of(key: str) -> InLayer | None:
    found = _LAYER.fullmatch(key)
    return InLayer(found[1], int(found[2]), found[3]) if found else None


def as_lora(key: str) -> LoraKey | None:
    found = _LORA.fullmatch(key)
    return LoraKey(found[1], found[2]) if found else None


def pairs_among(keys: Iterable[str]) -> dict[str, tuple[str | None, str | None]]:
    """Each module's A and B. A side that all experts share may be one 3-D tensor beside their numbered ones."""
    sides = {(lora.module, lora.side): key for key in keys if (lora := as_lora(key))}

    def key_of(module: str, side: str) -> str | None:
        return sides.get((module, side)) or sides.get((for_any_expert(module).replace(".{}", ""), side))

    pairs = {module: (key_of(module, "A"), key_of(module, "B")) for module, _ in sides}
    complete = {key for pair in pairs.values() if all(pair) for key in pair}
    return {module: pair for module, pair in pairs.items() if all(pair) or not complete & set(pair)}


def is_elsewhere(key: str) -> bool:
    """Whether the key is for something outside the language model."""
    return bool(_ELSEWHERE.search(key))


def is_base_copy(key: str) -> bool:
    """PEFT saves the base weights of an embedding that it adapts."""
    return key.endswith(".base_layer.weight")


def is_saved_module(key: str) -> bool:
    """A whole weight outside the layers, as PEFT's modules_to_save writes it for the LM head or the embeddings."""
    return not (as_lora(key) or layer_of(key) or is_elsewhere(key) or is_base_copy(key))


def expert_of(key: str) -> int | None:
    found = _EXPERT.search(key)
    return int(found[0]) if found else None


def for_any_expert(key: str) -> str:
    return _EXPERT.sub("{}", key, count=1)


def module_name(key: str) -> str:
    """Short, and the same in every layer and for every expert. A tower's module has the tower's name in front."""
    path = re.sub(r"\.(lora_.*|weight)$", "", key)
    words = [word for word in path.split(".") if not word.isdigit() and word != "{}"]
    tower = [word for word in words[:-2] if is_elsewhere(word)][:1]
    return ".".join(word for word in (*tower, *words[-2:]) if word not in ("layers", "model"))


def keys_of(tensor: SavedTensor) -> list[str]:
    return [tensor.key.replace("{}", str(number)) for number in range(tensor.copies)] or [tensor.key]


def with_copies(tensors: Iterable[SavedTensor]) -> Iterator[SavedTensor]:
    """One entry for the like tensors of experts 0 to n."""
    alike: dict[SavedTensor, list[SavedTensor]] = {}
    for tensor in tensors:
        alike.setdefault(replace(tensor, key=for_any_expert(tensor.key)), []).append(tensor)
    for template, found in alike.items():
        if len(found) > 1 and {expert_of(one.key) for one in found} == set(range(len(found))):
            yield replace(template, copies=len(found))
        else:
            yield from found
