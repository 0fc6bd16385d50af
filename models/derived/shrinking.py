"""Makes a config small. Counts of heads and experts, ties, biases and towers stay as they are."""

import copy
import itertools
import math
import re
from typing import Any

from ...cases import images
from ..family import Config
from ..published import WEIGHT_FORMATS
from .configs import text_of

VOCAB = 256
_HEAD_SIZE = 8
# Some language models take features from three of a tower's layers.
_TOWER_DEPTH = 3
_LONGEST_CONTEXT = 1 << 15

_DEPTH = re.compile(r"(vt_)?num_hidden_layers|num_(global_)?layers(_per_stack)?|n_layers?|depth")
_HIDDEN = re.compile(r"hidden_size|n_embd|d_model|embed_dim")
_HEADS = re.compile(r"num_attention_heads|num_heads|n_heads?")
_LAYER_NUMBERS = re.compile(r".*(_layers|_idxs|_indices|_indexes)")
_TOKEN = re.compile(r".*token_(ids?|index)")
_VOCAB = re.compile(r"(unpadded_)?vocab_size(_per_layer_input)?")
# These shrink by one factor, so that their ratios stay.
_OF_A_HEAD = re.compile(r"(?!mamba|linear|index).*head_dim|rotary_dim|query_pre_attn_scalar")
# These keep their order and their equalities.
_INNER = re.compile(
    r".*(intermediate_size|ffn_hidden_size|ffn_dim|expert_dim|n_inner|ff_dim)(_mlp)?|projector_\w+_(dim|size)"
)
_SMALL = re.compile(
    r".*_lora_rank|.*state_size|mamba_d_state|(mamba|linear|index).*head_dim|moe_latent_size|time_step_rank"
    r"|laurel_rank|hidden_size_per_layer_input|(mamba_)?chunk_size"
)
_STATE_HEADS = (("linear_num_key_heads", "linear_num_value_heads"), ("n_groups", "mamba_num_heads"))
# These follow the hidden size that they equal.
_LIKE_HIDDEN = re.compile(r".*(hidden_size|_dim)|d_model")


def _field(config: Config, pattern: re.Pattern[str]) -> int | None:
    return next((v for k, v in config.items() if pattern.fullmatch(k) and type(v) is int), None)


def depth_of(config: Config) -> int:
    return _field(text_of(config), _DEPTH) or len(text_of(config).get("layers_block_type") or "-")


def per_layer_settings(config: Config) -> list[tuple[str, ...]]:
    """What the config's lists say of each layer, such as the kind of its attention."""
    depth = depth_of(config)
    lists = [
        value
        for key, value in text_of(config).items()
        if isinstance(value, list) and len(value) == depth and not _LAYER_NUMBERS.fullmatch(key)
    ]
    return [tuple(str(values[layer]) for values in lists) for layer in range(depth)]


def _cut(section: Config, depth: int) -> None:
    before = depth_of(section)
    for key, value in section.items():
        is_pattern = isinstance(value, str) and key.endswith("_pattern") and len(value) == before
        if key == "deepstack_visual_indexes":
            section[key] = list(range(len(value)))
        elif _DEPTH.fullmatch(key) and type(value) is int:
            section[key] = min(value, depth)
        elif key == "per_layer_config" and isinstance(value, dict):
            section[key] = {layer: own for layer, own in value.items() if int(layer) < depth}
        elif is_pattern or (isinstance(value, list) and len(value) == before and before > depth):
            numbers = _LAYER_NUMBERS.fullmatch(key) and len(set(value)) == len(value)
            section[key] = [n for n in value if n < depth] if numbers else value[:depth]
        elif isinstance(value, list) and _LAYER_NUMBERS.fullmatch(key):
            section[key] = [number for number in value if number < depth]


def _towers(config: Config) -> list[Config]:
    return [
        value
        for key, value in config.items()
        if isinstance(value, dict) and key.endswith("_config") and re.search("vis|audio", key)
    ]


def fewest_layers(config: Config) -> int:
    """SGLang files a wrapped layer under its number, so a tower deeper than the language model would crash it."""
    return _TOWER_DEPTH if _towers(config) else 2


def first_layers(config: Config, depth: int) -> Config:
    """The model cut to its first layers, at its true widths."""
    config = copy.deepcopy(config)
    _cut(text_of(config), depth)
    for tower in _towers(config):
        _cut(tower, _TOWER_DEPTH)
    return config


def _fields(config: Config) -> list[tuple[Config, str, Any]]:
    """The config's fields at any depth, except those that describe the base weights' format."""
    own = [(config, key, value) for key, value in config.items() if key not in WEIGHT_FORMATS]
    return own + [found for _, _, value in own if isinstance(value, dict) for found in _fields(value)]


def _numbers(value: Any) -> list[int]:
    return [number for number in (value if isinstance(value, list) else [value]) if type(number) is int]


def _rewrite(section: Config, pattern: re.Pattern[str], new: dict[int, int]) -> None:
    for owner, key, value in _fields(section):
        if pattern.fullmatch(key) and _numbers(value):
            owner[key] = [new.get(n, n) for n in value] if isinstance(value, list) else new.get(value, value)


def _values(section: Config, pattern: re.Pattern[str]) -> list[int]:
    found = {n for _, key, value in _fields(section) if pattern.fullmatch(key) for n in _numbers(value)}
    return sorted(number for number in found if number > 0)


def _rotated_share(section: Config) -> float:
    shares = [v for _, key, v in _fields(section) if key in ("partial_rotary_factor", "rotary_pct") and v]
    return float(min(shares, default=1.0))


def _fit_rotation(section: Config, factor: float) -> None:
    """Lists that have an entry, or a share, for each pair of a head's columns."""
    for owner, key, value in _fields(section):
        if key in ("short_factor", "long_factor") and value:
            owner[key] = value[: round(len(value) * factor)]
        elif key == "mrope_section" and value:
            rest = [max(1, math.floor(share * factor)) for share in value[1:]]
            owner[key] = [round(sum(value) * factor) - sum(rest), *rest]


def _fewer_state_heads(section: Config, ranks: int) -> None:
    """The interpreter takes them one by one. Each rank keeps whole groups, with up to two heads in each."""
    for groups, heads in _STATE_HEADS:
        if section.get(groups) and section.get(heads):
            kept = math.gcd(section[groups], max(ranks, 2))
            section[heads] = math.lcm(
                kept * min(2, section[heads] // section[groups]), math.gcd(section[heads], ranks)
            )
            section.update({key: kept for key in section if key.endswith(groups)})


def _narrow_hidden(hidden: int, heads: int) -> int:
    step = math.lcm(heads, 16) if hidden % heads == 0 and heads > 1 else 64
    return next(width for width in itertools.count(step, step) if width >= 32)


def _narrow(section: Config, ranks: int) -> tuple[int, int]:
    """Returns the hidden size before and after."""
    hidden, heads = _field(section, _HIDDEN) or 64, _field(section, _HEADS) or 1
    hidden = section.get("embed_dim") or hidden
    sizes = _values(section, re.compile(r"(?!mamba|linear|index).*head_dim"))
    head = section.get("head_dim") or hidden // heads
    # Three sections of a rotation need more columns than one.
    pairs = 2 if any(key == "mrope_section" for _, key, _ in _fields(section)) else 1
    smallest = min([head, *sizes, section.get("rotary_dim") or head])
    factor = _HEAD_SIZE * pairs * math.ceil(0.5 / _rotated_share(section)) / smallest
    factor = min(1.0, factor if _field(section, _HEADS) else 1.0)
    scaled = {n: max(2, 2 * round(n * factor / 2)) for n in (head, *_values(section, _OF_A_HEAD))}
    is_implied = hidden == heads * head or not section.get("head_dim")
    narrow = min(hidden, heads * scaled[head] if is_implied and heads > 1 else _narrow_hidden(hidden, heads))
    follow = [(o, k) for o, k, v in _fields(section) if v == hidden and _LIKE_HIDDEN.fullmatch(k)]
    follow = [(o, k) for o, k in follow if not (_INNER.fullmatch(k) or _OF_A_HEAD.fullmatch(k))]
    _rewrite(section, _OF_A_HEAD, scaled)
    _fit_rotation(section, factor)
    # No matrix is square, so that a transposed one does not fit.
    unit = max(16, 8 * ranks)
    widths = (width for width in itertools.count(unit, unit) if narrow not in (width, 2 * width))
    _rewrite(section, _INNER, dict(zip(_values(section, _INNER), widths, strict=False)))
    _fewer_state_heads(section, ranks)
    _rewrite(section, _SMALL, {n: min(n, 16) for n in _values(section, _SMALL)})
    for owner, key in (
        *follow,
        *((section, key) for key in section if section[key] == hidden and _HIDDEN.fullmatch(key)),
    ):
        owner[key] = narrow
    return hidden, narrow


def special_tokens(config: Config) -> list[int]:
    return _values(config, _TOKEN)


def narrowed(config: Config, ranks: int) -> Config:
    """`ranks` must be able to share each MLP."""
    config = copy.deepcopy(config)
    text = text_of(config)
    towers = [tower for tower in _towers(config) if _field(tower, _HIDDEN)]
    outside = [(o, k, v) for o, k, v in _fields(config) if type(v) is int and _LIKE_HIDDEN.fullmatch(k)]
    widths = dict([*(_narrow(tower, ranks) for tower in towers), _narrow(text, ranks)])
    # Projections between a tower and the language model.
    for owner, key, value in outside:
        if owner[key] == value and value in widths and not _OF_A_HEAD.fullmatch(key):
            owner[key] = widths[value]
    if images.can_show(config):
        tower = config["vision_config"]
        for owner, key, value in _fields(config):
            if key in ("out_hidden_size", "text_hidden_size"):
                owner[key] = _field(text, _HIDDEN)
            elif key == "image_size" and type(value) is int:
                owner[key] = tower["patch_size"] * images.patches_a_side(config)
            elif key in ("mm_tokens_per_image", "image_seq_length"):
                owner[key] = 1
    _rewrite(config, _VOCAB, dict.fromkeys(_values(config, _VOCAB), VOCAB))
    beyond = [token for token in special_tokens(config) if token >= VOCAB]
    free = (token for token in reversed(range(VOCAB)) if token not in special_tokens(config))
    _rewrite(config, _TOKEN, dict(zip(beyond, free, strict=False)))
    if (text.get("max_position_embeddings") or 0) > 8 * _LONGEST_CONTEXT:
        text["max_position_embeddings"] = _LONGEST_CONTEXT
    return config


def widened(config: Config, head_size: int) -> Config:
    """A narrow config, with a language model whose heads have at least this size."""
    config = copy.deepcopy(config)
    text = text_of(config)
    hidden = _field(text, _HIDDEN) or head_size
    head = text.get("head_dim") or hidden // (_field(text, _HEADS) or 1)
    factor = math.ceil(head_size / head)
    of_towers = {id(owner) for tower in _towers(config) for owner, _, _ in _fields(tower)}
    for owner, key, value in _fields(config):
        follows = value == hidden and (_LIKE_HIDDEN.fullmatch(key) or _HIDDEN.fullmatch(key))
        is_width = follows or _OF_A_HEAD.fullmatch(key) or _INNER.fullmatch(key) or key == "kv_lora_rank"
        if is_width and _numbers(value) and (id(owner) not in of_towers or key.startswith(("out_", "text_"))):
            owner[key] = [n * factor for n in value] if isinstance(value, list) else value * factor
        elif key in ("short_factor", "long_factor") and value:
            owner[key] = value * factor
        elif key == "mrope_section" and value:
            owner[key] = [share * factor for share in value]
    return config
