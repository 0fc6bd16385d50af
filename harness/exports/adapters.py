"""The part of a reproduction that makes its adapters, and says what they mean."""

import itertools
import json
from collections.abc import Iterator

from ...cases import launches
from ...cases.folders import ADAPTER_CONFIG, Folder, Tensors
from ...cases.types import SavedAdapter, SavedTensor
from ...models.derived import anatomy, settings
from ...models.derived.anatomy import Anatomy, Matrix
from ...models.derived.matching import Matcher, Placement
from ...models.family import Config
from ...models.keys import as_lora, expert_of, for_any_expert, is_base_copy, keys_of, pairs_among, with_copies
from ...models.projections import PREFIX
from . import source
from .source import literal

# They do nothing to a trained adapter.
_IDLE_SETTINGS = ("inference_mode", "use_bdlora", "megatron_core", "qalora_group_size")


def _without_values(tensors: Tensors) -> tuple[SavedTensor, ...]:
    return tuple(with_copies(SavedTensor(key, stored.values.shape) for key, stored in tensors.items()))


def outline_of(folder: Folder) -> SavedAdapter:
    """The adapter's config, and its tensors' keys and shapes."""
    config = json.dumps(json.loads(folder.texts[ADAPTER_CONFIG]))
    return SavedAdapter(config, _without_values(folder.own_weights))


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
    """The expression for a key in the script."""
    short = key.removeprefix(PREFIX)
    if not is_for_each_expert or expert_of(short) is None:
        return literal(short)
    # Doubled braces stay text in an f-string.
    return "f" + literal(
        for_any_expert(short.replace("{", "{{").replace("}", "}}")).replace(".{}.", ".{e}.", 1)
    )


def _weight(model: Anatomy, matrix: Matrix, rows: range, expert: str | None) -> str:
    """The expression for a base weight, with a row for each output."""
    name = matrix.path if matrix.path in model.shapes else f"{matrix.path}.weight"
    text = f"weights[{literal(name)}]"
    if model.is_turned(matrix):
        text += ".mT"
    if expert:
        text += f"[{expert}]"
    if len(rows) < matrix.outputs:
        step = f":{rows.step}" if rows.step > 1 else ""
        text += f"[..., {rows.start}:{rows.stop}{step}, :]"
    return text


def _usual_key_of_b(key_of_a: str) -> str:
    return "_B".join(key_of_a.rsplit("_A", 1))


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
        looping, indent = count, "        " if count else "    "
        scale = settings.scale(config_of(adapter), settings.path_for_patterns(module, placement))
        has_an_experts_axis = 3 in (len(shapes[a]), len(shapes[b]))
        keys = [a] if b == _usual_key_of_b(a) else [a, b]
        update = f"{scale:.9g} * product(lora, {', '.join(_key(key, bool(count)) for key in keys)})"
        if (count or expert is not None) and has_an_experts_axis:
            update += "[0]"
        ends = itertools.accumulate((len(rows) for _, rows in placement.pieces), initial=0)
        for (matrix, rows), (start, stop) in zip(placement.pieces, itertools.pairwise(ends), strict=True):
            own = f"{update}[..., {start}:{stop}, :]" if len(placement.pieces) > 1 else update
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
    noise = f"noise({', '.join(map(str, tensor.shape))})"
    return noise if gain == 1 else f"{gain:g} * {noise}"


def _files(folder: Folder) -> Iterator[str]:
    *others, own = folder.weights
    files = {ADAPTER_CONFIG: "config", own: "with_peft_prefix(lora)"}
    files |= {name: literal(json.loads(text)) for name, text in folder.texts.items() if name not in files}
    for name in others:
        shapes = {key: stored.values.shape for key, stored in folder.weights[name].items()}
        yield from source.assignment("shapes", shapes, "    ")
        files[name] = "{key: torch.randn(shape) for key, shape in shapes.items()}"
    yield from source.filled(
        "return {", (f"{literal(name)}: {text}" for name, text in files.items()), "}", "    "
    )


def function(model: Anatomy, name: str, folder: Folder, merges: bool) -> Iterator[str]:
    adapter = outline_of(folder)
    yield f"def adapter_{name}(weights):"
    if merges:
        yield '    """Returns the adapter\'s files, and merges it into the weights."""'
    yield f"    torch.manual_seed({1000 + sum(name.encode())})"
    yield from source.assignment("config", config_of(adapter), "    ")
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
    yield from _files(folder)
