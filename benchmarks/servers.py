"""Starts real servers on loopback, sound and faulty, and prints what `run --server` makes of each."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import real_servers
from huggingface_hub import snapshot_download

from lora_conformance.harness import targets

LORA = "--enable-lora --max-lora-rank 16 --lora-target-modules"
ALL, LAYERS = f"{LORA} all", f"{LORA} qkv_proj o_proj gate_up_proj down_proj"
DP = f"{LAYERS} --lora-backend triton --tp 2"
WIDE = {"hidden_size": 512, "head_dim": 64, "num_attention_heads": 8, "moe_intermediate_size": 256}
WIDE |= {"num_hidden_layers": 12, "num_experts": 32, "num_experts_per_tok": 4, "vocab_size": 4096}
# Takes the fix of SGLang's pull request 24420 out of 1.0.1.
KV_REPLICATION = """
def _before_the_fix(self, B):
    base = self.base_layer
    rank, (whole_q, whole_k, _) = get_group_rank_size(base.tp_group)[0], base.output_sizes
    q, kv = base.q_proj_shard_size, base.kv_proj_shard_size
    starts = (q * rank, *(whole_q + k + kv * (rank // base.num_kv_head_replicas) for k in (0, whole_k)))
    return torch.cat([B[start : start + size] for start, size in zip(starts, (q, kv, kv))])


QKVParallelLinearWithLoRA.slice_lora_b_weights = _before_the_fix
"""
EVEN_SHARES = (
    "\nLoRAMemoryPool._column_parallel_lora_b_per_rank_dim = lambda _, name, rows, ranks: rows // ranks\n"
)


class Launch(NamedTuple):
    release: str
    flags: str
    # Settings of the tiny model, or a Hugging Face id.
    model: dict | str | None = None
    additions: dict | None = None


LAUNCHES = {
    "defaults": Launch("1.0.1", ALL),
    "virtual-experts": Launch("1.0.1", f"{ALL} --lora-use-virtual-experts"),
    "replicated-kv": Launch("1.0.1", f"{ALL} --tp 2 --ep 2", {"num_key_value_heads": 1}),
    "dp-attention": Launch("1.0.1", f"{DP} --attn-dp-size 2"),
    "shared-outer": Launch("1.0.1", f"{ALL} --experts-shared-outer-loras --lora-backend triton"),
    "smollm2": Launch("1.0.1", ALL, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "faulty-virtual-experts": Launch("0.5.22", f"{ALL} --lora-use-virtual-experts"),
    "faulty-replicated-kv": Launch(
        "1.0.1",
        f"{ALL} --tp 2",
        {"num_key_value_heads": 1},
        {"srt/lora/layers.py": KV_REPLICATION, "srt/lora/mem_pool.py": EVEN_SHARES},
    ),
    "faulty-dp-attention": Launch("0.5.20", f"{DP} --dp 2 --enable-dp-attention"),
}


def tree_of(launch, folder, trees):
    root = targets.resolve(str(trees / launch.release) if trees else launch.release).root
    if not launch.additions:
        return root
    left_out = shutil.ignore_patterns("multimodal_gen", "*.so", "__pycache__")
    shutil.copytree(root / "sglang", folder / "tree/sglang", ignore=left_out)
    for name, code in launch.additions.items():
        with (folder / "tree/sglang" / name).open("a") as file:
            file.write(code)
    return folder / "tree"


def model_of(launch, folder, device):
    if isinstance(launch.model, str):
        (folder / "model").symlink_to(
            snapshot_download(launch.model, allow_patterns=["*.json", "*.safetensors"])
        )
        return folder / "model"
    return real_servers.tiny_model(
        folder / "model", **(WIDE if device == "cuda" else {}) | (launch.model or {})
    )


def run_once(server, seed, folder):
    words = ["run", f"--server={server.url}", f"--seed={seed}", f"--report-dir={folder}", "--no-pinned"]
    started, environment = time.monotonic(), os.environ | {"LORA_CONFORMANCE_API_KEY": real_servers.KEY}
    program = [sys.executable, "-m", "lora_conformance.cli.main"]
    subprocess.run([*program, *words], env=environment, stdout=subprocess.DEVNULL, check=False)
    seconds, report = time.monotonic() - started, json.loads((folder / "report.json").read_text())
    counts = ", ".join(f"{count} {name}" for name, count in report["counts"].items() if count)
    found = [
        f"{one['signature']} ({one['description'][1].partition(' on ')[2]})" for one in report["findings"]
    ]
    own = report["server"] or {"requests": 0, "noise": 0}
    return (
        f"seed {seed}: exit {report['exit_code']}, {seconds:.0f} s, {own['requests']} requests, "
        f"noise {own['noise']:.2g}; {'; '.join([counts, *found])}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launches", nargs="*", default=list(LAUNCHES), help=", ".join(LAUNCHES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--trees", type=Path, help="a folder with each release unpacked under its number")
    arguments = parser.parse_args()
    for name in arguments.launches:
        with tempfile.TemporaryDirectory() as scratch:
            launch, folder = LAUNCHES[name], Path(scratch)
            tree, model = tree_of(launch, folder, arguments.trees), model_of(launch, folder, arguments.device)
            with real_servers.started(tree, model, launch.flags, arguments.device) as server:
                for seed in range(arguments.seeds):
                    print(name, run_once(server, seed, folder / "report"), flush=True)
                    assert server.adapters() == []


if __name__ == "__main__":
    main()
