"""Small kernels of our own, for test_interpreter.py. They patch Triton, so they need their own process."""

import inspect
import json
import sys
import traceback

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from lora_conformance.cases.observations import Observation
from lora_conformance.kernels import runner
from lora_conformance.kernels.interpreter import launches
from lora_conformance.kernels.monitors import hazards

launches.install()


@triton.jit
def copy_second_row(source, target):
    assert tl.program_id(0) == 1, "a compiled kernel never looks at this"
    tl.store(target + tl.arange(0, 32)[None, :], source.load([1, 0]))


@triton.jit
def to_fp8(source, target):
    tl.store(target + tl.arange(0, 8), tl.load(source + tl.arange(0, 8)).to(tl.float8e4nv))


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


@triton.jit
def conversions(brain, half, to_half, out, size: tl.constexpr):
    lanes = tl.arange(0, size)
    x = tl.load(brain + lanes)
    tl.store(to_half + lanes, x.to(tl.float16))
    tl.store(out + lanes, tl.load(half + lanes).to(tl.bfloat16))
    tl.store(out + size + lanes, -x)
    tl.store(out + 2 * size + lanes, x * 1.5)
    tl.store(out + 3 * size + lanes, tl.fma(x, x, x))
    tl.store(out + 4 * size + lanes, lanes.to(tl.bfloat16))


@triton.jit
def copy_chosen_rows(flags, source, target, count, size: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, size)
    mask = (tl.load(flags + row) > 0) & (lanes < count)
    tl.store(target + row * size + lanes, tl.load(source + row * size + lanes, mask=mask), mask=mask)
    tl.atomic_add(target + row * size + lanes, 10.0, mask=mask)


@triton.jit
def count_up(limit, out):
    for index in tl.range(1, tl.load(limit), 2):
        # A Python int has no `to`, and would round the quotient down.
        tl.store(out + index, index.to(tl.int64) * 10 + (-index) // 2)
    for index in range(0, tl.load(limit), 2):
        tl.store(out + index, index)


@triton.heuristics({"size": lambda arguments: triton.next_power_of_2(arguments["count"])})
@triton.jit
def fill(target, count, size: tl.constexpr):
    tl.store(target + tl.arange(0, size), 1.0)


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


def bfloat16_converts_as_torch_does():
    torch.manual_seed(0)
    x, half = torch.randn(64).bfloat16(), torch.randn(64).half()
    to_half, out = torch.zeros(64).half(), torch.zeros(5, 64).bfloat16()
    conversions[(1,)](x, half, to_half, out, 64)
    fused = (x.double() * x.double() + x.double()).bfloat16()
    expected = [half.bfloat16(), -x, x * 1.5, fused, torch.arange(64).bfloat16()]
    torch.testing.assert_close(to_half, x.half(), rtol=0, atol=0)
    torch.testing.assert_close(out, torch.stack(expected), rtol=0, atol=0)


def a_scalar_comparison_masks_a_block():
    for dtype in (torch.int32, torch.int64, torch.float32, torch.bfloat16):
        flags, target = torch.tensor([2, -1, 1], dtype=dtype), torch.zeros(3, 4)
        copy_chosen_rows[(3,)](flags, torch.arange(12.0), target, 3, 4)
        assert target.tolist() == [[10, 11, 12, 0], [0, 0, 0, 0], [18, 19, 20, 0]]


def a_loop_runs_to_a_loaded_bound_with_a_tensor_index():
    out = torch.full((7,), -1)
    count_up[(1,)](torch.tensor([6], dtype=torch.int32), out)
    assert out.tolist() == [0, 10, 2, 29, 4, 48, -1]


def a_launch_through_heuristics_is_watched():
    with pytest.raises(launches.KernelError) as caught:
        fill[(1,)](torch.zeros(3), count=3)
    assert "writes element 3 of target" in str(caught.value.__cause__)


def an_overrun_is_caught():
    for source, target, message in (
        (5, 8, "reads element 5 of source"),
        (8, 5, "writes element 5 of target"),
    ):
        with pytest.raises(launches.KernelError) as caught:
            copy[(1,)](torch.ones(source), torch.zeros(target), 6, 8)
        assert message in str(caught.value.__cause__)


def a_descriptor_loads_past_an_assertion():
    target = torch.ones(32)
    copy_second_row[(1,)](TensorDescriptor.from_tensor(torch.arange(32.0).view(2, 16), [1, 32]), target)
    assert target.tolist() == [*range(16, 32), *[0] * 16]


def fp8_rounds_to_nearest_even_and_saturates():
    target = torch.zeros(8, dtype=torch.float8_e4m3fn)
    to_fp8[(1,)](torch.tensor([1.99, 3.99, -127, 17, 19, 500, 0.003, 0]), target)
    assert target.float().tolist() == [2, 4, -128, 16, 20, 448, 2**-8, 0]


def a_masked_overrun_is_not():
    target = torch.zeros(5)
    copy[(1,)](torch.ones(5), target, 5, 8)
    assert target.tolist() == [1] * 5


@triton.jit
def share(data, WAY: tl.constexpr):
    me = tl.program_id(0)
    if WAY == "own elements":
        tl.store(data + me, tl.load(data + me) + 1)
    if WAY == "atomic sum":
        tl.atomic_add(data, 1, sem="relaxed")
    if WAY == "same value, read back":
        tl.store(data, 7)
        tl.store(data + 1 + me, tl.load(data))
    if WAY == "load and store":
        tl.store(data, tl.load(data) + 1)
    if WAY == "different values":
        tl.store(data, me + 1)
    if WAY == "atomic within a block":
        tl.atomic_add(data, 1, scope="cta")
    if WAY == "first clears, all add":
        tl.store(data, 5, mask=me == 0)
        tl.atomic_add(data, 1)
    if WAY == "last clears what all read":
        tl.store(data + 1 + me, tl.load(data))
        tl.store(data, 9, mask=me == 2)
    if WAY == "half of another's word":
        tl.store(data, 1 << 20, mask=me == 0)
        tl.store(data + 1 + me, tl.load(data.to(tl.pointer_type(tl.int16)) + 1))


@triton.jit
def last_one_sums(parts, arrivals, ORDER: tl.constexpr):
    tl.store(parts + tl.program_id(0), 1)
    if tl.atomic_add(arrivals, 1, sem=ORDER) == 3:
        tl.store(parts, tl.sum(tl.load(parts + tl.arange(0, 4))))


def races_of(kernel, *args):
    kernel(*args)
    hazards.take(seen := Observation())
    return [hazard.message for hazard in seen.hazards]


def programs_that_cannot_tell_their_order_do_not_race():
    for way in ("own elements", "atomic sum", "same value, read back"):
        assert races_of(share[(3,)], torch.zeros(4, dtype=torch.int32), way) == [], way
    assert races_of(share[(3,)], torch.zeros(4, dtype=torch.bfloat16), "atomic sum") == []


def programs_that_can_do():
    for way in (
        "load and store",
        "different values",
        "atomic within a block",
        "first clears, all add",
        "last clears what all read",
        "half of another's word",
    ):
        assert races_of(share[(3,)], torch.zeros(4, dtype=torch.int32), way), way


def a_race_names_both_accesses():
    (message,) = races_of(share[(2,)], torch.zeros(4), "load and store")
    line = inspect.getsourcelines(share.fn)[1] + 11
    place = f"element 0 of data at interpreted_kernels.py:{line}"
    assert message.endswith(f"in share: program (0, 0, 0) writes {place}; program (1, 0, 0) reads {place}")


def only_a_release_and_an_acquire_order_programs():
    for order in ("acq_rel", "acquire", "release", "relaxed"):
        races = races_of(last_one_sums[(4,)], torch.zeros(4), torch.zeros(1, dtype=torch.int32), order)
        assert bool(races) == (order != "acq_rel"), order


if __name__ == "__main__":
    speed, *claims = sys.argv[1:]
    assert runner.prepare("cpu", stock=speed == "stock")["interpreter"] == speed
    for claim in claims:
        try:
            # The speed-up records the first time, and replays the second.
            globals()[claim]()
            globals()[claim]()
            print(json.dumps([claim, "holds"]))
        except (Exception, pytest.fail.Exception):
            print(json.dumps([claim, traceback.format_exc()]))
