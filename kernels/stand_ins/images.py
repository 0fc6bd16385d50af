"""In place of a model's image processor, which needs the model's own files. The tower itself is real."""

import hashlib
import inspect
from typing import Any

import torch

from ...cases import images, launches
from ...cases.types import ArchitectureCase
from ..bridge.features import around, find, find_module, need
from .packages import supplied
from .usage import note

_TYPES = (
    "sglang.srt.managers.req_types",
    "sglang.srt.multimodal.modality",
    "sglang.srt.managers.schedule_batch",
)
_MANAGER = "sglang.srt.managers.tokenizer_manager"
_SET_UP = ("import_processors", "get_mm_processor", "get_processor_wrapper", "_get_processor_wrapper")


def _processed(case: ArchitectureCase, ids: list[int]) -> Any:
    note("image-processor")
    config = launches.parsed(case.config)
    inputs = {name: torch.tensor(values) for name, values in images.inputs(config, case.seed).items()}
    token, (start, end) = images.token(config), images.bounds(config)
    item = need("MultimodalDataItem", *_TYPES)(
        modality=need("Modality", *_TYPES).IMAGE,
        offsets=[(ids.index(token or 0),) * 2],
        feature=inputs.pop("pixel_values"),
        model_specific_data=inputs,
    )
    fields: dict[str, object] = {
        "mm_items": [item],
        "input_ids": ids,
        "im_token_id": token,
        "im_start_id": start,
        "im_end_id": end,
    }
    if "image_grid_thw" in inputs:
        # An image of one token has the same place on all three axes.
        fields["mrope_positions"] = torch.arange(len(ids)).repeat(3, 1)
        fields["mrope_position_delta"] = torch.zeros(1, 1, dtype=torch.long)
    return (find("MultimodalProcessorOutput", *_TYPES) or dict)(**fields)


def install(case: ArchitectureCase) -> None:
    for module in (find_module(_MANAGER), find_module("sglang.srt.managers.scheduler")):
        for name in set(_SET_UP) & vars(module).keys():
            setattr(module, name, lambda *_, **__: None)
    supplied["blake3.blake3"] = lambda data=b"", **_: hashlib.blake2s(data)
    if case.image:

        @around(need("TokenizerManager", _MANAGER), "_create_tokenized_object")
        def with_the_image(stock: Any, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(stock).bind(*args, **kwargs)
            given.arguments["mm_inputs"] = _processed(case, list(given.arguments["input_ids"]))
            return stock(*given.args, **given.kwargs)
