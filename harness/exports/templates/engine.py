"""Serves a tiny model with sglang.Engine, and compares its logprobs with transformers'."""

import asyncio
import contextlib
import faulthandler
import json
import multiprocessing
import os
import tempfile
import unittest
from pathlib import Path

import peft
import safetensors.torch
import sglang
import torch
import transformers
from sglang.srt.managers import io_struct

MODEL_CLASS = transformers.LlamaForCausalLM
CONFIG = {}
# Fields of a published config.json that SGLang reads, and transformers does not save.
PUBLISHED_FIELDS = {}
FLAGS = {}
ENVIRONMENT = {}
# Prompts keep below this token, and so clear of the special ones.
LAST_TOKEN = 128
# How far logprobs may differ. Rounding gives about a tenth of this, and an adapter moves them by about 1.
TOLERANCE = 0.05


def noise(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


def prompt(seed, length):
    return [8 + (7 + 13 * seed + 29 * place) % (LAST_TOKEN - 8) for place in range(length)]


def base_model(version=0):
    torch.manual_seed(version)
    model = MODEL_CLASS(MODEL_CLASS.config_class(**CONFIG)).float().eval()
    for weight in model.state_dict().values():
        if weight.dim() > 1:
            weight.copy_(noise(*weight.shape))
    return model


def product(lora, key_of_a, key_of_b=None):
    """B @ A."""
    return lora[key_of_b or "_B".join(key_of_a.rsplit("_A", 1))] @ lora[key_of_a]


def with_peft_prefix(lora):
    return {f"base_model.model.{key}": tensor for key, tensor in lora.items()}


def adapter_a(weights):
    return {}


ADAPTERS = {"a": adapter_a}


def merged_model(adapter, version):
    model = base_model(version)
    # An adapter on a tied LM head leaves the embeddings as they are.
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone())
    if adapter:
        ADAPTERS[adapter](model.state_dict())
    return model


def peft_model(adapter, version):
    model = base_model(version)
    return peft.PeftModel.from_pretrained(model, adapter) if adapter else model


REFERENCE = merged_model


def request(names, prompts, new_tokens, samples=1, **further):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "n": samples, "ignore_eos": True}
    fields = {"input_ids": prompts, "lora_path": names if any(names) else None, "sampling_params": sampling}
    return fields | {"return_logprob": True, "top_logprobs_num": 16} | further


def check(asked, answers, adapters, version=0):
    """Each prompt's logprobs must be those of its adapter, over that version of the base weights."""
    first_samples = answers[:: asked["sampling_params"]["n"]]
    for adapter, ids, answer in zip(adapters, asked["input_ids"], first_samples, strict=True):
        details = answer["meta_info"]
        ids = ids + [token for _, token, _ in details["output_token_logprobs"]]
        rows = details["input_top_logprobs"][1:] + details["output_top_logprobs"]
        got = torch.tensor([[logprob for logprob, _, _ in row] for row in rows])
        tokens = torch.tensor([[token for _, token, _ in row] for row in rows])
        logits = REFERENCE(adapter, version)(input_ids=torch.tensor([ids[:-1]])).logits[0, -len(rows) :]
        expected = logits.log_softmax(-1).gather(1, tokens)
        print(f"{adapter or 'base model'}: expected {expected[-1, :3].tolist()}, got {got[-1, :3].tolist()}")
        gap = (got - expected).abs().mean(1).max()
        assert gap < TOLERANCE, f"the logprobs differ by {gap:.2f}"


def generate_with_key(engine, asked):
    """Engine.generate does not pass extra_key on. The HTTP server does."""
    stream = engine.tokenizer_manager.generate_request(io_struct.GenerateReqInput(**asked), None)
    return engine.loop.run_until_complete(anext(stream))


def generate_or_be_refused(engine, asked):
    with contextlib.suppress(ValueError):
        engine.generate(**asked)


def id_of(engine, name):
    return engine.tokenizer_manager.lora_registry.get_all_adapters()[name].lora_id


def load_from_tensors(engine, name, adapter, **further):
    tensors = safetensors.torch.load_file(f"{adapter}/adapter_model.safetensors")
    config = json.loads(Path(adapter, "adapter_config.json").read_text())
    return engine.load_lora_adapter_from_tensors(name, tensors, config, **further)


def update_weights(engine, version):
    base_model(version).save_pretrained("update")
    tensors = safetensors.torch.load_file("update/model.safetensors")
    has_sessions = hasattr(engine, "begin_weight_update")
    if has_sessions:
        engine.begin_weight_update()
    print(engine.update_weights_from_tensor(list(tensors.items())))
    if has_sessions:
        engine.end_weight_update()


def update_weights_from_disk(engine, version):
    base_model(version).save_pretrained("update")
    print(engine.update_weights_from_disk("update"))


def overwrite(name, adapter):
    """A trainer saves each version of an adapter to the same folder."""
    save(Path(name), ADAPTERS[adapter](base_model().state_dict()))


def open_session(engine):
    streaming = {"streaming": True} if FLAGS.get("enable_streaming_session") else {}
    return {"params": {"id": engine.open_session(1024, **streaming)}, "tokens": []}


def take_turn(engine, session, asked):
    """Afterwards `asked` has all the tokens that the answer depends on."""
    (ids,), names = asked["input_ids"], asked["lora_path"]
    one = asked | {"input_ids": ids, "lora_path": names and names[0]}
    answer = engine.generate(**one, session_params=session["params"])
    asked["input_ids"] = [session["tokens"] + ids]
    session["tokens"] = asked["input_ids"][0] + answer["output_ids"]
    session["params"]["rid"] = answer["meta_info"]["id"]
    return [answer]


def pause(engine, mode):
    return engine.tokenizer_manager.pause_generation(io_struct.PauseGenerationReqInput(mode=mode))


def resume(engine):
    return engine.tokenizer_manager.continue_generation(io_struct.ContinueGenerationReqInput())


def let_calls_run(engine, seconds):
    engine.loop.run_until_complete(asyncio.sleep(seconds))


def turn_the_event_loop(engine):
    engine.loop.stop()
    engine.loop.run_forever()


def wait_for(engine, *calls):
    engine.loop.run_until_complete(asyncio.wait(calls))


def exit_if_it_hangs():
    faulthandler.dump_traceback_later(20, exit=True)


def make_calls(engine):
    pass


def save(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(content))
        elif name.endswith(".safetensors"):
            safetensors.torch.save_file(content, folder / name)
        else:
            torch.save(content, folder / name)


def serve(folder):
    os.chdir(folder)
    os.environ.update(ENVIRONMENT)
    base_model().to(getattr(torch, FLAGS["dtype"])).save_pretrained("model")
    save(Path("model"), {"config.json": json.loads(Path("model/config.json").read_text()) | PUBLISHED_FIELDS})
    for adapter, make_files in ADAPTERS.items():
        save(Path(adapter), make_files(base_model().state_dict()))
    with sglang.Engine(model_path="model", skip_tokenizer_init=True, **FLAGS) as engine, torch.no_grad():
        make_calls(engine)


class TestLoRAEngine(unittest.TestCase):
    def test_calls_are_served_correctly(self):
        with tempfile.TemporaryDirectory() as folder:
            # An engine that dies kills its caller.
            process = multiprocessing.Process(target=serve, args=[folder])
            process.start()
            process.join()
        self.assertEqual(process.exitcode, 0, "see the output above")


if __name__ == "__main__":
    unittest.main()
