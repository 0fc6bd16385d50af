"""An image as a processor hands it to a model: just large enough to become one token."""

import numpy as np
from numpy.typing import NDArray

from ..models.family import Config
from . import noise

Inputs = dict[str, NDArray[np.float32] | NDArray[np.int64]]


def _first(config: Config, *names: str) -> int | None:
    return next((config[name] for name in names if config.get(name) is not None), None)


def can_show(config: Config) -> bool:
    return bool(token(config) and (config.get("vision_config") or {}).get("patch_size"))


def token(config: Config) -> int | None:
    return _first(config, "image_token_id", "image_token_index")


def bounds(config: Config) -> tuple[int | None, int | None]:
    """The tokens before and after an image, if the model has such."""
    start = _first(config, "vision_start_token_id", "image_start_token_id", "boi_token_index", "boi_token_id")
    end = _first(config, "vision_end_token_id", "image_end_token_id", "eoi_token_index", "eoi_token_id")
    return start, end


def tokens(config: Config) -> list[int]:
    start, end = bounds(config)
    return [one for one in (start, token(config), end) if one is not None]


def patches_a_side(config: Config) -> int:
    """The side of the square of patches that the model merges into a token."""
    tower = config | config["vision_config"]
    shuffled = round(1 / tower.get("pixel_shuffle_ratio", 1))
    return _first(tower, "spatial_merge_size", "downsample_factor") or shuffled


def inputs(config: Config, seed: int) -> Inputs:
    """The image's tensors, as transformers names them. Some towers take patches, and others the picture."""
    tower, side = config["vision_config"], patches_a_side(config)
    patch, frames = tower["patch_size"], tower.get("temporal_patch_size")
    shape = (side * side, 3 * frames * patch * patch) if frames else (1, 3, side * patch, side * patch)
    pixels = noise.dense(seed, "image", shape, "real", "bfloat16").astype(np.float32)
    if frames:
        return {"pixel_values": pixels, "image_grid_thw": np.array([[1, side, side]])}
    return {"pixel_values": pixels, "image_sizes": np.array([shape[2:]])}
