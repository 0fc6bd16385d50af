"""What a graph's capture allows and forbids. `python capture_rules.py cuda` holds a GPU to the same table."""

import multiprocessing
import sys

import torch

SET_UP = """
host, host_number = torch.arange(8.0), torch.tensor(1.0)
host_index, host_position = torch.tensor([1, 2]), torch.tensor(1)
vector, number, index, position = (one.to(gpu) for one in (host, host_number, host_index, host_position))
pinned, mask, matrix = host.pin_memory(), vector < 4, vector.view(2, 4).clone()
side, earlier = cuda.Stream(), cuda.Event()
earlier.record()
def work_on(stream):
    with cuda.stream(stream):
        vector.add_(1)
"""
FORBIDDEN = """
vector[0].item()
vector.tolist()
vector.cpu()
bool(vector[0])
range(position)
f"{number}"
torch.equal(vector, vector + 1)
vector.nonzero()
vector[mask]
vector[mask] = number
vector.unique()
index.bincount()
vector.masked_select(mask)
torch.where(mask)
vector.histc(4)
torch.nn.functional.one_hot(index)
vector[:2].repeat_interleave(index)
vector[0] = 1
matrix[0, 0] = 1
vector[0] = host_number
vector[index] = 1
vector[0:2] = host[:2]
vector[[0, 1]]
vector[host_index]
vector[position]
vector[:position]
vector.narrow(0, position, 1)
torch.zeros(position, device=gpu)
vector.masked_fill(mask, number)
torch.where(mask, vector, host_number)
torch.tensor([1, 2], device=gpu)
torch.as_tensor([1, 2], device=vector.device)
vector.new_tensor([1.0])
torch.arange(4).to(vector.device)
vector.copy_(host, non_blocking=True)
host.copy_(vector, non_blocking=True)
vector.copy_(pinned)
pinned.copy_(vector)
cuda.synchronize()
cuda.current_stream().synchronize()
earlier.query()
earlier.wait()
cuda.current_stream().wait_stream(side)
side.wait_stream(cuda.current_stream()); work_on(side)
work_on(side); cuda.current_stream().wait_stream(side)
""".strip().splitlines()
ALLOWED = """
host[1:].sum().item()
host.tolist()
torch.zeros(2, device=host.device).tolist()
vector[mask] = 0
vector[0:1] = 1
matrix[0] = 1
matrix[:, 0] = 1
vector[0] += 1
vector[0] = number
vector[0:2] = host_number
vector[index] = number
vector[host_position]
vector[index]
vector.fill_(number)
vector + host_number
vector.to(torch.int32).to(vector.device)
torch.tensor([], device=gpu)
torch.full((2,), 1, device=gpu)
vector.copy_(pinned, non_blocking=True)
pinned.copy_(vector, non_blocking=True)
torch.tensor([1, 2], pin_memory=True).to(gpu, non_blocking=True)
vector.to("cpu", non_blocking=True)
vector[:0].cpu()
vector[:2].repeat_interleave(index, output_size=3)
vector.repeat_interleave(2)
vector.masked_fill(mask, host_number)
torch.where(mask, 1, 0)
torch.nn.functional.one_hot(index, 4)
vector.histc(4, 0, 8)
vector.sort()
cuda.Event().wait()
side.wait_stream(cuda.current_stream())
work_on(side)
side.wait_stream(cuda.current_stream()); work_on(side); cuda.current_stream().wait_stream(side)
""".strip().splitlines()


def fails_on_a_gpu(statement):
    names = {"torch": torch, "cuda": torch.cuda, "gpu": "cuda"}
    exec(SET_UP + statement, names)
    exec(SET_UP, names)
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            exec(f"vector.add_(1); {statement}", names)
    except RuntimeError:
        return True
    return False


def fails_on_a_cpu(statement):
    from lora_conformance.kernels.stand_ins import cpu, operators, streams

    cpu.prepare_torch()
    cpu.answer_as_a_gpu()
    names = {"__name__": "sglang.srt.lora.wrapper", "torch": torch}
    exec("cuda, gpu = __cuda__, __gpu__", names)
    with operators.watching():
        exec(SET_UP, names)
        try:
            with streams.capturing():
                exec(statement, names)
        except streams.CaptureFails:
            return True
    return False


if __name__ == "__main__":
    fails = fails_on_a_gpu if sys.argv[1:] == ["cuda"] else fails_on_a_cpu
    if fails is fails_on_a_cpu:
        import lora_conformance.kernels.stand_ins.cpu  # noqa: F401
    # A failed capture spoils its process.
    with multiprocessing.get_context("fork").Pool(8, maxtasksperchild=1) as pool:
        verdicts = dict(zip(FORBIDDEN + ALLOWED, pool.map(fails, FORBIDDEN + ALLOWED, 1), strict=True))
    wrong = [statement for statement, failed in verdicts.items() if failed != (statement in FORBIDDEN)]
    print(f"{len(verdicts) - len(wrong)} of {len(verdicts)} agree", *wrong, sep="\n")
    sys.exit(bool(wrong))
