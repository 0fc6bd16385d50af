"""The part of a reproduction that makes its adapters, and says what they mean."""

import itertools
from collections.abc import Iterator

from ...cases import launches
from ...cases.types import SavedAdapter, SavedTensor
from ...models.derived import anatomy, settings
from ...models.derived.anatomy import Anatomy, Matrix
from ...models.derived.matching import Matcher, Placement
from ...models.derived.settings import PREFIX
from ...models.family import Config
from ...models.keys import as_lora, expert_of, for_any_expert, is_base_copy, keys_of, pairs_among
from . import source
from .source import literal

# They do nothing to a trained adapter.
_IDLE_SETTINGS = ("inference_mode", "use_bdlora", "megatron_core", "qalora_group_size")


def config_of(adapter: SavedAdapter) -> Config:
    config = {
        name: value for name, value in launches.parsed(adapter.config).items() if name not in _IDLE_SETTINGS
    }
    usual = {"bias": "none", "task_type": "CAUSAL_LM", "init_lora_weights": True}
    return {name: value for name, value in config.items() if usual.get(name, ()) != value} | (
        {"task_type": "CAUSAL_LM"} if config.get("alora_invocation_tokens") else {}
    )


def _tensors(adapter: SavedAdapter) -> list[SavedTensor]:
    return [tensor for tensor in adapter.tensors if not is_base_copy(tensor.key)]


def _shapes(adapter: SavedAdapter) -> dict[str, tuple[int, ...]]:
    filled = (tensor for tensor in _tensors(adapter) if not launches.is_empty(tensor))
    return {key: tensor.shape for tensor in filled for key in keys_of(tensor)}


def _placed(model: Anatomy, adapter: SavedAdapter) -> Iterator[tuple[str, str, str, Placement]]:
    shapes, matcher = _shapes(adapter), Matcher(model, launches.parsed(adapter.config))
    for module, (a, b) in pairs_among(shapes).items():
        if a and b and (placement := matcher.place(module, shapes[a], shapes[b])):
            yield module, a, b, placement


def needs_peft(model: Anatomy, adapter: SavedAdapter) -> bool:
    """Whether its meaning is more than a sum of products."""
    config = config_of(adapter)
    return (
        any(config.get(name) for name in ("alora_invocation_tokens", "layer_replication", "lora_bias"))
        or config.get("init_lora_weights") not in (None, False, "gaussian")
        or any(placement.form == "folded" for *_, placement in _placed(model, adapter))
    )


def _key(key: str, is_for_each_expert: bool) -> str:
    """As the script names it."""
    short = key.removeprefix(PREFIX)
    if not is_for_each_expert or expert_of(short) is None:
        return literal(short)
    # Doubled braces stay text in an f-string.
    return "f" + literal(
        for_any_expert(short.replace("{", "{{").replace("}", "}}")).replace(".{}.", ".{e}.", 1)
    )


def _weight(model: Anatomy, matrix: Matrix, rows: range, expert: str | None) -> str:
    """With a row for each output."""
    name = matrix.path if matrix.path in model.shapes else f"{matrix.path}.weight"
    cut = f"[..., {rows.start}:{rows.stop}{f':{rows.step}' * (rows.step > 1)}, :]" * (
        len(rows) < matrix.outputs
    )
    return f"weights[{literal(name)}]{'.mT' * model.is_turned(matrix)}{f'[{expert}]' if expert else ''}{cut}"


def _merges(model: Anatomy, adapter: SavedAdapter) -> Iterator[str]:
    copies = {tensor.key: tensor.copies for tensor in adapter.tensors}
    shapes, looping = _shapes(adapter), 0
    for module, a, b, placement in _placed(model, adapter):
        count = (
            max(copies.get(for_any_expert(key), 0) for key in (a, b)) if placement.form == "numbered" else 0
        )
        expert = expert_of(f"{module}.")
        if count and expert:
            continue
        if count and count != looping:
            yield f"    for e in range({count}):"
        looping, indent = count, "    " * (1 + bool(count))
        scale = settings.scale(config_of(adapter), settings.path_for_patterns(module, placement))
        has_an_experts_axis = 3 in (len(shapes[a]), len(shapes[b]))
        keys = [a] if b == a[::-1].replace("A_", "B_", 1)[::-1] else [a, b]
        update = f"{scale:.9g} * product(lora, {', '.join(_key(key, bool(count)) for key in keys)})"
        if (count or expert is not None) and has_an_experts_axis:
            update += "[0]"
        ends = itertools.accumulate((len(rows) for _, rows in placement.pieces), initial=0)
        for (matrix, rows), (start, stop) in zip(placement.pieces, itertools.pairwise(ends), strict=True):
            own = update + f"[..., {start}:{stop}, :]" * (len(placement.pieces) > 1)
            weight = _weight(model, matrix, rows, "e" if count else None if expert is None else str(expert))
            yield from source.filled(f"{weight}.add_(", [own], ")", indent)


def _replacements(model: Anatomy, adapter: SavedAdapter) -> Iterator[str]:
    """PEFT's modules_to_save, and its trained biases, take the place of the base model's weights."""
    for tensor in _tensors(adapter):
        name = tensor.key.removeprefix(PREFIX).replace(".base_layer", "")
        if not as_lora(tensor.key) and model.shapes.get(name) == tensor.shape:
            yield from source.filled(
                f"weights[{literal(name)}].copy_(", [f"lora[{_key(tensor.key, False)}]"], ")", "    "
            )


def _values(tensor: SavedTensor, adapter: SavedAdapter) -> str:
    """An update about as large as its weight, whatever the adapter's scale."""
    if launches.is_empty(tensor):
        return f"torch.empty({tensor.shape})"
    lora, config = as_lora(tensor.key), config_of(adapter)
    gain = anatomy.magnitude(settings.scale(config, "") ** 2) if lora and lora.side == "B" else 1
    if lora and lora.side == "A" and "lora_embedding" in tensor.key:
        gain = round(tensor.shape[-1] ** 0.5)
    return f"{f'{gain:g} * ' * (gain != 1)}noise({', '.join(map(str, tensor.shape))})"


def function(model: Anatomy, name: str, adapter: SavedAdapter, merges: bool) -> Iterator[str]:
    yield f"def adapter_{name}(weights):" if merges else f"def adapter_{name}():"
    if merges:
        yield '    """Returns its config and its tensors, and merges it into the weights."""'
    yield f"    torch.manual_seed({1000 + sum(name.encode())})"
    yield from source.mapping("config = ", config_of(adapter), indent="    ")
    yield "    lora = {"
    for tensor in _tensors(adapter):
        entry = f"{_key(keys_of(tensor)[0], bool(tensor.copies))}: {_values(tensor, adapter)}"
        yield (
            f"        **{{{entry} for e in range({tensor.copies})}},"
            if tensor.copies
            else f"        {entry},"
        )
    yield "    }"
    if merges:
        yield from _merges(model, adapter)
        yield from _replacements(model, adapter)
    yield "    return config, lora"
