"""Decides whose fault an exception is, and whether it is a refusal or a crash."""

import dataclasses
import linecache
import re
import traceback
from pathlib import Path

import triton
from triton.runtime.errors import InterpreterError

from ...cases.observations import RANKS_DISAGREE, Locus, Stop, StopKind
from ..cuda.compiler import complaint
from ..interpreter.bounds import OutOfBounds
from ..interpreter.launches import KernelError
from ..monitors import debugger
from ..monitors.watchdog import Spinning
from ..stand_ins.packages import Placeholder
from ..stand_ins.streams import CaptureFails
from ..stand_ins.stubs import is_missing_from_a_stand_in
from ..stand_ins.usage import StandInError
from .features import Absent, SetUpError

_SUITE = str(Path(__file__).parents[2])
_OUR_CODE = (f"{_SUITE}/kernels/", f"{_SUITE}/cases/", f"{_SUITE}/models/")
# These only pass a call along.
_TRANSPARENT = (
    *(f"stand_ins/{name}.py" for name in ("packages", "cpu", "operators", "ranks", "collectives")),
    *("cuda/gpu.py", "cuda/guard_bands.py"),
)
_LOOK_UPS = ("bridge/features.py", "stand_ins/stubs.py")
_SHAPE_COMPLAINT = re.compile(
    r"not divisible|\bshape|\bsizes? mismatch|\bdim \d+ does not match", re.IGNORECASE
)
_NO_HARDWARE = re.compile(
    r"not compiled with CUDA|No CUDA GPUs|NVIDIA driver|out of memory|can't allocate memory|meta tensors?\b"
    r"|_STATUS_ALLOC_FAILED"
)
_DEVICE_FAULT = re.compile(
    r"illegal memory access|misaligned address|unspecified launch failure|device-side assert triggered"
)
_FAILED_CAPTURE = re.compile(
    r"when stream is capturing|error during capture|unjoined work|on uncaptured work|on a capturing"
    r"|in a capturing stream|during CUDA graph capture"
)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|gloo.*(Read|Write) error", re.IGNORECASE)


class RanksDisagree(Exception):
    """They have scheduled different batches."""


def _headline(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__


def frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.endswith(_TRANSPARENT)
    ]


def bridging_file(error: BaseException) -> str:
    """The file of ours that reached for SGLang last."""
    ours = [frame.filename for frame in frames(error) if frame.filename.startswith(f"{_SUITE}/kernels/")]
    reaching = [name for name in ours if not name.endswith(_LOOK_UPS)]
    return reaching[-1].removeprefix(f"{_SUITE}/") if reaching else ""


def _is_refusal(error: BaseException, raised_at: traceback.FrameSummary) -> bool:
    """SGLang raised it on purpose, in words, and neither about a tensor's shape nor to assert that it has failed."""
    statement = linecache.getline(raised_at.filename, raised_at.lineno or 0).strip()
    # Python points into the condition of an assertion that spans lines.
    deliberate = statement.startswith("raise ") or isinstance(error, AssertionError)
    if isinstance(error, AssertionError) and str(error).startswith("Failed to "):
        return False
    if isinstance(error, NotImplementedError) and " must implement " in str(error):
        # An abstract method speaks to a developer, and tells a user nothing.
        return False
    return deliberate and len(str(error).split()) >= 3 and not _SHAPE_COMPLAINT.search(str(error))


def _may_compile(cause: BaseException) -> bool:
    """Python raised it in the kernel's own body, or the interpreter lacks a function that the kernel calls.

    The checks that the compiler shares are inside Triton.
    """
    is_plain_python = "/sglang/" in traceback.extract_tb(cause.__traceback__)[-1].filename
    return is_plain_python or (isinstance(cause, ValueError) and "`_semantic` argument" in str(cause))


def _kernel_stop(error: KernelError) -> Stop:
    cause, kernel = error.__cause__ or error, error.kernel
    if isinstance(cause, OutOfBounds):
        return Stop("out-of-bounds", f"{kernel} {cause}", locus=Locus(kernel=kernel, argument=cause.argument))
    locus = Locus(kernel=kernel)
    if isinstance(cause, triton.TritonError) and not isinstance(cause, InterpreterError):
        message = f"{kernel}: {complaint(cause)}"
    else:
        origin = traceback.extract_tb(cause.__traceback__)[-1]
        interpreter_failed = "triton/runtime/" in origin.filename or origin.filename.startswith(_OUR_CODE)
        if interpreter_failed and origin.name != "_new_static_assert":
            return Stop("error", f"Triton's interpreter failed in {kernel}: {_headline(cause)}", locus=locus)
        message = f"{kernel}: {_headline(cause)}"
    return Stop("does-not-compile", message, locus=locus, ask_compiler=_may_compile(cause))


def _is_ours(error: BaseException) -> bool:
    """Whether the error is the suite's or the machine's. Either way, it says nothing about SGLang."""
    return (
        isinstance(error, StandInError | SetUpError | ImportError | MemoryError)
        or bool(_NO_HARDWARE.search(str(error)))
        or is_missing_from_a_stand_in(error)
        or Placeholder.__name__ in str(error)
    )


def _placed(message: str, where: traceback.FrameSummary) -> str:
    return f"{message} (in {where.name}, {Path(where.filename).name}:{where.lineno})"


def _is_in_lora(stack: list[traceback.FrameSummary], root: Path) -> bool:
    return any("lora" in f"{frame.filename.removeprefix(str(root))} {frame.name}".lower() for frame in stack)


def _exception_stop(error: BaseException, root: Path, may_refuse: bool, lora_only: bool) -> Stop:
    stack = frames(error)
    ours = [position for position, frame in enumerate(stack) if frame.filename.startswith(_OUR_CODE)]
    below_us = stack[ours[-1] + 1 :] if ours else stack
    theirs = [frame for frame in below_us if frame.filename.startswith(f"{root}/sglang/")]
    where = theirs[-1] if theirs else stack[-1]
    message = _placed(_headline(error), where)
    locus = Locus(exception=type(error).__name__, function=where.name)
    if _LOST_PEER.search(str(error)):
        return Stop("error", message, lost_a_peer=True)
    if not theirs:
        return Stop("error", f"{_headline(error)} (bridged in {bridging_file(error)})", locus=locus)
    if _is_ours(error):
        return Stop("error", message, locus=locus, bridge=bridging_file(error))
    # Only code that is about LoRA is on trial. The rest runs on our stand-ins, and may well trip over them.
    if lora_only and not _is_in_lora(theirs, root) and "WithLoRA" not in str(error):
        return Stop("error", message, locus=locus, bridge=bridging_file(error))
    if may_refuse and stack[-1] is where and _is_refusal(error, where):
        return Stop("refused", _headline(error), locus=locus)
    return Stop("crash", message, locus=locus)


def _spinning_stop(error: Spinning, root: Path) -> Stop:
    inside = [frame.name for frame in frames(error) if frame.filename.startswith(f"{root}/sglang/")]
    if not inside:
        return Stop("error", "the suite's own code made no progress")
    locus = Locus(aspect="no progress", outermost_function=inside[0])
    return Stop("hang", f"no progress in {inside[-1]}", locus=locus)


def device_fault(error: BaseException, rank: int) -> Stop | None:
    """CUDA reports a kernel's fault at some later call, so the place of the exception says nothing."""
    if not (fault := _DEVICE_FAULT.search(str(error))):
        return None
    message = f"the GPU reports: {fault[0]}. `replay --sanitize` names the kernel"
    kind: StopKind = "crash" if "assert" in fault[0] else "out-of-bounds"
    return Stop(kind, message, rank=rank, locus=Locus(aspect=fault[0]))


def _first_of_a_capture(error: BaseException | None) -> BaseException | None:
    """One that CUDA raises in a capture is followed by another at the capture's end."""
    if error is None:
        return None
    is_one = isinstance(error, CaptureFails) or _FAILED_CAPTURE.search(str(error))
    return _first_of_a_capture(error.__context__) or (error if is_one else None)


def _capture_stop(error: BaseException, root: Path, lora_only: bool) -> Stop | None:
    """A stream that is never joined shows at the end, where none of SGLang's code is running."""
    if not (first := _first_of_a_capture(error)):
        return None
    words = str(first).splitlines()[0]
    theirs = [frame for frame in frames(first) if frame.filename.startswith(f"{root}/sglang/")]
    if "unjoined" in words:
        return Stop("crash", words, locus=Locus(aspect="graph capture"))
    if not theirs or (lora_only and not _is_in_lora(theirs, root)):
        return None
    where = theirs[-1]
    return Stop("crash", _placed(words, where), locus=Locus(aspect="graph capture", function=where.name))


def stop_for(
    error: BaseException, root: Path, rank: int, step: int | None, may_refuse: bool, lora_only: bool = True
) -> Stop:
    """`may_refuse` says that a server would survive the exception, or has yet to start.

    Without `lora_only`, any code of SGLang's is on trial. A control must then show that LoRA is to blame.
    """
    if isinstance(error, Absent):
        return Stop(
            "absent",
            str(error),
            symbol=error.symbol,
            bridge=bridging_file(error),
            environment_mismatch=error.is_environment,
        )
    if fault := device_fault(error, rank):
        return fault
    if isinstance(error, Spinning):
        stop = _spinning_stop(error, root)
    elif isinstance(error, RanksDisagree):
        stop = Stop("hang", f"the ranks would wait for each other: {error}", locus=RANKS_DISAGREE)
    elif isinstance(error, KernelError):
        stop = _kernel_stop(error)
    else:
        stop = _capture_stop(error, root, lora_only) or _exception_stop(error, root, may_refuse, lora_only)
    if stop.kind not in ("refused", "error"):
        debugger.post_mortem(error.__cause__ or error if isinstance(error, KernelError) else error)
    return dataclasses.replace(stop, rank=rank, step=step, trace="".join(traceback.format_exception(error)))
