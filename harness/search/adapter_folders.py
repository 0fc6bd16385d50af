"""What trainers leave in an adapter's folder, beside its A and B matrices."""

import json
from collections.abc import Callable

from msgspec.structs import replace

from ...cases.adapter_files import PEFT_PREFIX
from ...cases.types import OtherFile, SavedAdapter, SavedTensor
from ...models.derived.adapters import MARKERS
from ...models.keys import layer_of

Checkpoint = tuple[SavedTensor, ...]
Edit = Callable[[SavedAdapter, Checkpoint], SavedAdapter]


def _with_a_whole_module(name: str) -> Edit:
    def edit(adapter: SavedAdapter, checkpoint: Checkpoint) -> SavedAdapter:
        # A tensor that is no A or B is followed into the server by its marker.
        own = (
            SavedTensor(PEFT_PREFIX + tensor.key, tensor.shape, "constant", MARKERS[0])
            for tensor in checkpoint
            if f"{name}." in tensor.key
        )
        config = json.dumps(json.loads(adapter.config) | {"modules_to_save": [name]})
        return replace(adapter, config=config, tensors=(*adapter.tensors, *own))

    return edit


def _with_an_empty_layer(adapter: SavedAdapter, _: Checkpoint) -> SavedAdapter:
    """As ZeRO-3 saves what it has not gathered."""
    tensors = (
        replace(t, shape=(0,)) if (at := layer_of(t.key)) and at.number else t for t in adapter.tensors
    )
    return replace(adapter, tensors=tuple(tensors))


def _with_merged_weights(adapter: SavedAdapter, checkpoint: Checkpoint) -> SavedAdapter:
    return replace(adapter, other_file=OtherFile("model.safetensors", checkpoint))


EDITS: dict[str, Edit] = {
    "saved-head": _with_a_whole_module("lm_head"),
    "empty-tensors": _with_an_empty_layer,
    "merged-weights": _with_merged_weights,
    "saved-embeddings": _with_a_whole_module("embed_tokens"),
}
