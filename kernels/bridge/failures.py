"""Decides whose fault an exception is, and whether it is a refusal or a crash."""

import linecache
import re
import traceback
from pathlib import Path

import triton
from triton.runtime.errors import InterpreterError

from ...strategies.cases.observations import Stop
from ..compiler import complaint
from ..interpreter.bounds import OutOfBounds
from ..interpreter.launches import KernelError
from ..stand_ins.scheduler import is_missing_from_a_stand_in
from ..stand_ins.usage import StandInError
from ..watchdog import Spinning
from .probes import Absent, SetUpError

_SUITE = str(Path(__file__).parents[2])
_OUR_CODE = (f"{_SUITE}/kernels/", f"{_SUITE}/strategies/")
# These only pass a call along.
_TRANSPARENT = ("stand_ins/packages.py", "stand_ins/cpu.py", "kernels/gpu.py", "kernels/guard_bands.py")
_SHAPE_COMPLAINT = re.compile(
    r"not divisible|\bshape|\bsizes? mismatch|\bdim \d+ does not match", re.IGNORECASE
)
# Once a server runs, only such words make an exception a refusal.
_UNSUPPORTED = re.compile(r"\b(not|are|is) supported\b")
_NO_HARDWARE = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|NVIDIA driver|out of memory|can't allocate memory"
)
_DEVICE_FAULT = re.compile(
    r"illegal memory access|misaligned address|unspecified launch failure|device-side assert triggered"
)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|gloo.*(Read|Write) error", re.IGNORECASE)


def _headline(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.endswith(_TRANSPARENT)
    ]


def _is_refusal(error: BaseException, raised_at: traceback.FrameSummary) -> bool:
    """SGLang raised it on purpose, in words, and neither about a tensor's shape nor to assert that it has failed."""
    statement = linecache.getline(raised_at.filename, raised_at.lineno or 0).strip()
    # Python points into the condition of an assertion that spans lines.
    deliberate = statement.startswith("raise ") or isinstance(error, AssertionError)
    if isinstance(error, AssertionError) and str(error).startswith("Failed to "):
        return False
    return deliberate and len(str(error).split()) >= 3 and not _SHAPE_COMPLAINT.search(str(error))


def _is_plain_python(cause: BaseException) -> bool:
    """Python raised it in the kernel's own body. The checks that the compiler shares are inside Triton."""
    return "/sglang/" in traceback.extract_tb(cause.__traceback__)[-1].filename


def _kernel_stop(error: KernelError) -> tuple[str, str, str]:
    cause = error.__cause__ or error
    if isinstance(cause, OutOfBounds):
        return "out-of-bounds", f"{error.kernel} {cause}", f"{error.kernel}: {cause.argument}"
    if isinstance(cause, triton.TritonError) and not isinstance(cause, InterpreterError):
        return "does-not-compile", f"{error.kernel}: {complaint(cause)}", error.kernel
    origin = traceback.extract_tb(cause.__traceback__)[-1]
    interpreter_failed = "triton/runtime/" in origin.filename or origin.filename.startswith(_OUR_CODE)
    if interpreter_failed and origin.name != "_new_static_assert":
        return "error", f"Triton's interpreter failed in {error.kernel}: {_headline(cause)}", error.kernel
    return "does-not-compile", f"{error.kernel}: {_headline(cause)}", error.kernel


def _exception_stop(error: BaseException, root: Path, may_refuse: bool) -> tuple[str, str, str]:
    stack = frames(error)
    ours = [position for position, frame in enumerate(stack) if frame.filename.startswith(_OUR_CODE)]
    below_us = stack[ours[-1] + 1 :] if ours else stack
    theirs = [frame for frame in below_us if frame.filename.startswith(f"{root}/sglang/")]
    where = theirs[-1] if theirs else stack[-1]
    message = f"{_headline(error)} (in {where.name}, {Path(where.filename).name}:{where.lineno})"
    signature = f"{type(error).__name__} in {where.name}"
    if isinstance(error, StandInError | SetUpError | ImportError | MemoryError) or _NO_HARDWARE.search(
        str(error)
    ):
        return "error", message, signature
    if is_missing_from_a_stand_in(error):
        return "error", message, signature
    if _LOST_PEER.search(str(error)):
        return "error", message, "lost a peer"
    # Only code that is about LoRA is on trial. The rest runs on our stand-ins, and may well trip over them.
    in_lora = any(
        "lora" in f"{frame.filename.removeprefix(str(root))} {frame.name}".lower() for frame in theirs
    )
    if not in_lora and not (theirs and "WithLoRA" in str(error)):
        return "error", message, signature
    if (may_refuse or _UNSUPPORTED.search(str(error))) and stack[-1] is where and _is_refusal(error, where):
        return "refused", _headline(error), signature
    return "crash", message, signature


def device_fault(error: BaseException, rank: int) -> Stop | None:
    """CUDA reports a kernel's fault at some later call, so the place of the exception says nothing."""
    if not (fault := _DEVICE_FAULT.search(str(error))):
        return None
    message = f"the GPU reports: {fault[0]}. `replay --sanitize` names the kernel"
    return Stop("crash" if "assert" in fault[0] else "out-of-bounds", message, fault[0], rank)


def stop_for(error: BaseException, root: Path, rank: int, step: int | None, may_refuse: bool) -> Stop:
    if isinstance(error, Absent):
        return Stop("absent", str(error))
    if fault := device_fault(error, rank):
        return fault
    if isinstance(error, Spinning):
        inside = [frame.name for frame in frames(error) if frame.filename.startswith(f"{root}/sglang/")]
        if not inside:
            return Stop("error", "the suite's own code made no progress", "spinning", rank, step)
        # The innermost function is wherever the loop happened to be.
        kind, message, signature = "hang", f"no progress in {inside[-1]}", f"no progress under {inside[0]}"
    elif isinstance(error, KernelError):
        kind, message, signature = _kernel_stop(error)
    else:
        kind, message, signature = _exception_stop(error, root, may_refuse)
    trace = "".join(traceback.format_exception(error))
    doubtful = kind == "does-not-compile" and _is_plain_python(error.__cause__ or error)
    return Stop(kind, message, signature, rank, step, trace, ask_compiler=doubtful)  # type: ignore[arg-type]
