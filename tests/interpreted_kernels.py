"""Small kernels of our own, for test_interpreter.py. They patch Triton, so they need their own process."""

import sys

import pytest
import torch
import triton
import triton.language as tl

from lora_conformance.kernels import runner
from lora_conformance.kernels.interpreter import launches


@triton.jit
def arithmetic(x, y, wide, out, size: tl.constexpr):
    square = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    left, right = tl.load(x + square), tl.load(y + square)
    tl.store(out + square, left * right)
    tl.store(out + size * size + square, left + right)
    tl.store(out + 2 * size * size + square, tl.load(wide + square).to(tl.bfloat16))
    tl.store(out + 3 * size * size + square, tl.dot(left, right).to(tl.bfloat16))
    tl.store(out + 4 * size * size + square, tl.where(left > right, left, right))
    tl.atomic_add(out + 5 * size * size + square, left)


@triton.jit
def copy(source, target, count, size: tl.constexpr):
    lanes = tl.arange(0, size)
    tl.store(target + lanes, tl.load(source + lanes, mask=lanes < count), mask=lanes < count)


def bfloat16_agrees_with_torch():
    torch.manual_seed(0)
    x, y, wide = torch.randn(16, 16).bfloat16(), torch.randn(16, 16).bfloat16(), torch.randn(16, 16)
    # Ties, which go to the even neighbour.
    wide[0, :4] = torch.tensor([257.0, 259.0, -257.0, float("inf")])
    out = torch.ones(6, 16, 16, dtype=torch.bfloat16)
    arithmetic[(1,)](x, y, wide, out, 16)
    expected = [
        x * y,
        x + y,
        wide.bfloat16(),
        (x.double() @ y.double()).bfloat16(),
        torch.maximum(x, y),
        x + 1,
    ]
    torch.testing.assert_close(out, torch.stack(expected), rtol=0, atol=0)


def an_overrun_is_caught():
    for source, target, message in (
        (5, 8, "reads element 5 of source"),
        (8, 5, "writes element 5 of target"),
    ):
        with pytest.raises(launches.KernelError) as caught:
            copy[(1,)](torch.ones(source), torch.zeros(target), 6, 8)
        assert message in str(caught.value.__cause__)


def a_masked_overrun_is_not():
    target = torch.zeros(5)
    copy[(1,)](torch.ones(5), target, 5, 8)
    assert target.tolist() == [1] * 5


if __name__ == "__main__":
    launches.install()
    runner.prepare("cpu", stock=sys.argv[2] == "stock")
    globals()[sys.argv[1]]()
    print("holds")
