"""A reproduction that starts `sglang.Engine` on a tiny model, and compares its logprobs with transformers'."""

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ...cases.adapter_files import adapter_name
from ...models.derived import anatomy, configs
from ...models.derived.settings import PREFIX
from ...models.family import Config
from ...models.keys import keys_of
from ...models.published import CannotBuild, unquantized
from . import adapters, source
from .calls import Calls
from .scenario import Scenario
from .source import literal

# Of a logprob. Rounding gives about a tenth of it, and an adapter moves one by about 1.
_TOLERANCES = {"float32": 0.05, "float16": 0.05, "bfloat16": 0.3}
# A script imports those that it uses.
_IMPORTS = (
    "asyncio contextlib faulthandler json multiprocessing os tempfile",
    "peft sglang torch transformers",
)


def _telling_fields(config: Config) -> Config:
    """Without those that transformers would fill in by itself."""
    short, whole = copy.deepcopy(config), configs.as_object(config).to_dict()

    def is_the_same() -> bool:
        try:
            return bool(configs.as_object(short).to_dict() == whole)
        except CannotBuild:
            return False

    for section in (*(value for key, value in short.items() if key.endswith("_config") and value), short):
        for key in [key for key in section if key != "architectures"]:
            value = section.pop(key)
            if not is_the_same():
                section[key] = value
    return {
        key: value for key, value in short.items() if key not in ("architectures", "dtype", "torch_dtype")
    }


def _unsaved(config: Config) -> Config:
    """What published configs have, and transformers writes under another name."""
    name, saved = configs.architecture_of(config), configs.as_object(config).to_dict()
    fields = {key: value for key, value in _telling_fields(config).items() if key not in saved}
    return fields | ({} if configs.model_class(name).__name__ == name else {"architectures": [name]})


def _model(config: Config) -> Iterator[str]:
    kind = configs.model_class(configs.architecture_of(config))
    yield "def base_model(version=0):"
    yield "    torch.manual_seed(version)"
    yield f"    model = transformers.{kind.__name__}(transformers.{kind.config_class.__name__}(**CONFIG)).float().eval()"
    yield "    for weight in model.state_dict().values():"
    yield "        if weight.dim() > 1:"
    yield "            weight.copy_(noise(*weight.shape))"
    yield "    return model"


def _trained_model(scenario: Scenario, by_peft: bool) -> Iterator[str]:
    yield "def trained_model(name, version=0):"
    yield "    model = base_model(version)"
    if by_peft:
        yield "    return peft.PeftModel.from_pretrained(model, name) if name else model"
        return
    if scenario.config.get("tie_word_embeddings"):
        yield "    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # An adapter is not tied."
    yield "    if name:"
    yield "        ADAPTERS[name](model.state_dict())"
    yield "    return model"


def _request() -> Iterator[str]:
    yield "def request(names, prompts, new_tokens, samples=1, start=-1, **further):"
    yield '    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "n": samples, "ignore_eos": True}'
    yield '    further |= {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": 16}'
    yield "    return dict(input_ids=prompts, lora_path=names if any(names) else None, sampling_params=sampling, **further)"


def _check(calls: Calls, tolerance: float) -> Iterator[str]:
    yield "def check(engine, asked, names, version=0):"
    if calls.has_cache_keys:
        yield "    # Engine.generate does not pass extra_key on. The HTTP server does."
        yield "    stream = engine.tokenizer_manager.generate_request(sglang.srt.managers.io_struct.GenerateReqInput(**asked), None)"
        yield "    answers = engine.loop.run_until_complete(anext(stream))"
    else:
        yield "    answers = engine.generate(**asked)"
    yield '    for name, ids, answer in zip(names, asked["input_ids"], answers[:: asked["sampling_params"]["n"]]):'
    yield '        ids = ids + [token for _, token, _ in answer["meta_info"]["output_token_logprobs"]]'
    yield '        rows = [*answer["meta_info"]["input_top_logprobs"][1:], *answer["meta_info"]["output_top_logprobs"]]'
    yield "        logits = trained_model(name, version)(input_ids=torch.tensor([ids[:-1]])).logits[0, -len(rows) :]"
    yield "        got = torch.tensor([[value for value, _, _ in row] for row in rows])"
    yield "        expected = logits.log_softmax(-1).gather(1, torch.tensor([[token for _, token, _ in row] for row in rows]))"
    yield "        print(f\"{name or 'base model'}: expected logprobs {expected[-1, :3].tolist()}, got {got[-1, :3].tolist()}\")"
    yield f'        assert (gap := (got - expected).abs().mean(1).max()) < {tolerance}, f"the logprobs differ by {{gap:.2f}}"'


def _update() -> Iterator[str]:
    yield "def update_weights(engine, version):"
    yield '    base_model(version).save_pretrained("update")'
    yield '    getattr(engine, "begin_weight_update", lambda: None)()  # Older releases have no sessions.'
    yield '    print(engine.update_weights_from_tensor(list(load_file("update/model.safetensors").items())))'
    yield '    getattr(engine, "end_weight_update", lambda: None)()'


def _saving(scenario: Scenario, by_peft: bool) -> Iterator[str]:
    yield "    for name, make in ADAPTERS.items():"
    yield f"        config, lora = make({'' if by_peft else 'base_model().state_dict()'})"
    yield "        os.mkdir(name)"
    yield '        json.dump(config, open(f"{name}/adapter_config.json", "w"))'
    saved = "{" + literal(PREFIX) + " + key: value for key, value in lora.items()}"
    if any(adapter.is_pickled for adapter in scenario.adapters):
        yield f'        torch.save({saved}, f"{{name}}/adapter_model.bin")'
    else:
        yield f'        save_file({saved}, f"{{name}}/adapter_model.safetensors")'


def _other_files(scenario: Scenario) -> Iterator[str]:
    for index, other in enumerate(adapter.other_file for adapter in scenario.adapters):
        if other:
            folder, save = (
                adapter_name(index),
                "save_file" if other.name.endswith(".safetensors") else "torch.save",
            )
            shapes = {key: tensor.shape for tensor in other.tensors for key in keys_of(tensor)}
            yield from source.mapping("shapes = ", shapes, indent="    ")
            yield f"    {save}({{key: torch.randn(shape) for key, shape in shapes.items()}}, {literal(f'{folder}/{other.name}')})"
            if other.is_indexed:
                yield f'    json.dump({{"weight_map": {{"": {literal(other.name)}}}}}, open("{folder}/model.safetensors.index.json", "w"))'


def _lora_paths(scenario: Scenario) -> list[Any]:
    early = [
        (adapter_name(i), one.pinned)
        for i, one in enumerate(scenario.adapters)
        if one.loaded == "at-start-up"
    ]
    return [
        {"lora_name": name, "lora_path": name, "pinned": True} if pinned else name for name, pinned in early
    ]


def _main(scenario: Scenario, calls: Calls, by_peft: bool) -> Iterator[str]:
    yield "def main(folder):"
    yield "    os.chdir(folder)"
    if scenario.variables:
        yield from source.mapping(
            "os.environ |= ", {k: str(v) for k, v in scenario.variables.items()}, indent="    "
        )
    yield '    base_model().to(getattr(torch, FLAGS["dtype"])).save_pretrained("model")'
    if unsaved := _unsaved(unquantized(scenario.config)):
        yield f'    config = json.load(open("model/config.json")) | {literal(unsaved)}  # As SGLang reads it.'
        yield '    json.dump(config, open("model/config.json", "w"))'
    if scenario.adapters:
        yield from _saving(scenario, by_peft)
        yield from _other_files(scenario)
    yield '    with sglang.Engine(model_path="model", skip_tokenizer_init=True, **FLAGS) as engine, torch.no_grad():'
    yield from (f"        {line}" for line in calls)


def _imports(body: str) -> list[str]:
    groups = [
        [f"import {name}" for name in names.split() if re.search(rf"\b{name}\.", body)] for names in _IMPORTS
    ]
    if used := [name for name in ("load_file", "save_file") if f"{name}(" in body]:
        groups[1].append(f"from safetensors.torch import {', '.join(used)}")
    return [*groups[0], "", *groups[1]]


def text(scenario: Scenario, flags: dict[str, Any], calls: Calls, heading: list[str]) -> str:
    """`flags` are the scenario's, as the target spells them."""
    config = unquantized(scenario.config)
    model, names = anatomy.of(config), [adapter_name(index) for index in range(len(scenario.adapters))]
    by_peft = any(adapters.needs_peft(model, adapter) for adapter in scenario.adapters)
    paths = _lora_paths(scenario)
    vocab = min(configs.text_of(config)["vocab_size"] // 2, 128)
    comparison = [_trained_model(scenario, by_peft), _check(calls, _TOLERANCES[flags["dtype"]])]
    blocks: list[Iterable[str]] = [
        [
            *source.mapping("CONFIG = ", _telling_fields(config)),
            *source.mapping("FLAGS = ", flags | ({"lora_paths": paths} if paths else {})),
            "noise = lambda *shape: torch.randn(shape) / shape[-1] ** 0.5",
            f"prompt = lambda seed, length: [(7 + 13 * seed + 29 * place) % {vocab - 8} + 8 for place in range(length)]",
            *['product = lambda lora, a, b=None: lora[b or "_B".join(a.rsplit("_A", 1))] @ lora[a]']
            * bool(names and not by_peft),
        ],
        _model(config),
        *(
            adapters.function(model, name, one, not by_peft)
            for name, one in zip(names, scenario.adapters, strict=True)
        ),
        source.filled("ADAPTERS = {", (f'"{name}": adapter_{name}' for name in names), "}"),
        _request(),
        *(comparison if scenario.compares_values else []),
        *([_update()] if calls.updates else []),
        _main(scenario, calls, by_peft),
        [
            "def test_lora():",
            "    with tempfile.TemporaryDirectory() as folder:",
            "        process = multiprocessing.Process(target=main, args=[folder])  # An engine that dies kills its caller.",
            "        process.start(), process.join()",
            '    assert process.exitcode == 0, "see the output above"',
        ],
        ['if __name__ == "__main__":', "    test_lora()"],
    ]
    body = "\n\n".join("\n".join(block) for block in blocks)
    return "\n".join([*heading, *_imports(body), "", body]) + "\n"
