"""SGLang's own HTTP server on loopback, with a model of random weights."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import requests

KEY = "hunter2Xyz"
FLAGS = "--enable-lora --max-lora-rank 16 --lora-target-modules all --max-device-loras 3 --dtype float32"
# Otherwise an idle scheduler takes a whole core from the other tests.
FLAGS += " --sleep-on-idle"


def tiny_model(folder, **settings):
    import torch
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 64, "moe_intermediate_size": 24, "head_dim": 16}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 4}
    settings = sizes | counts | {"num_experts_per_tok": 2, "max_position_embeddings": 512} | settings
    config = transformers.Qwen3MoeConfig(**settings, initializer_range=settings["hidden_size"] ** -0.5)
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    transformers.Qwen3MoeForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


class RealServer(NamedTuple):
    url: str
    model: Path
    tree: Path

    def post(self, route, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        return requests.post(f"{self.url}/{route}", json=body, headers=headers, timeout=60).json()

    def adapters(self):
        return [card["id"] for card in requests.get(f"{self.url}/v1/models", timeout=60).json()["data"][1:]]

    @contextlib.contextmanager
    def with_fault(self, name):
        (switch := self.tree / "sglang/fault").write_text(name)
        try:
            yield
        finally:
            switch.unlink()

    @contextlib.contextmanager
    def serving(self, name, folder):
        assert (answer := self.post("load_lora_adapter", lora_name=name, lora_path=str(folder)))["success"], (
            answer
        )
        try:
            yield
        finally:
            self.post("unload_lora_adapter", lora_name=name)


@contextlib.contextmanager
def started(sglang, model, flags=FLAGS, device="cpu"):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    words = [
        f"--sglang={sglang}",
        f"--device={device}",
        "-m",
        "sglang.launch_server",
        f"--model-path={model}",
    ]
    words += ["--host=127.0.0.1", f"--port={port}", f"--admin-api-key={KEY}", "--skip-tokenizer-init"]
    log = Path(model).with_name(f"{port}.log")
    with log.open("wb") as output:
        command = [sys.executable, "-m", "lora_conformance.cli.main", "python", *words, *flags.split()]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        while "ready to roll" not in log.read_text():
            assert process.poll() is None
            time.sleep(0.2)
        yield RealServer(f"http://127.0.0.1:{port}", Path(model), Path(sglang))
    except Exception as error:
        error.add_note(f"the server's log ends with:\n{log.read_text()[-6000:]}")
        raise
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
