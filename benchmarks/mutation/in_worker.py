"""Runs inside a worker before its first case: `trace FOLDER FILE...`, or `mutate FILE MUTATED-FILE LINE`."""

import gc
import importlib
import linecache
import os
import pickle
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import coverage
from triton.runtime.interpreter import InterpretedFunction

from lora_conformance.cases.files import case_id
from lora_conformance.kernels import runner


def _trace_writing_through(folder: str, files: Collection[str], name: str) -> Callable[..., Any]:
    """For an engine's processes, which are forked, and killed with no chance to save what they have reached."""
    seen = set[tuple[str, int, int]]()

    def note(file: str, start: int, end: int) -> None:
        if (file, start, end) not in seen:
            seen.add((file, start, end))
            with Path(folder, f"{os.getpid()}-{name}.arcs").open("ab") as log:
                log.write(pickle.dumps((name, {file: [(start, end)]})))

    def on_call(frame: FrameType, *_: Any) -> Any:
        if (file := frame.f_code.co_filename) not in files:
            return None
        outside = last = -frame.f_code.co_firstlineno

        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal last
            if event in ("line", "return"):
                note(file, last, frame.f_lineno if event == "line" else outside)
                last = frame.f_lineno
            return on_line

        return on_line

    return on_call


def _set_tracer(tracer: Any) -> None:
    sys.settrace(tracer)
    threading.settrace(tracer)


def trace(folder: str, *files: str) -> None:
    stock, tracer = (
        runner.observe,
        coverage.Coverage(data_file=None, branch=True, include=files, config_file=False),
    )
    tracer.set_option("run:disable_warnings", ["no-data-collected"])

    def observe(case: Any, place: Any) -> Any:
        if case.kind.starts_engine:
            _set_tracer(_trace_writing_through(folder, frozenset(files), case_id(case)))
            try:
                return stock(case, place)
            finally:
                _set_tracer(None)
        with tracer.collect():
            seen = stock(case, place)
        data = tracer.get_data()
        with Path(folder, f"{os.getpid()}.arcs").open("ab") as log:
            pickle.dump((case_id(case), {name: data.arcs(name) for name in data.measured_files()}), log)
        data.erase()
        return seen

    runner.observe = observe


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def mutate(file: str, mutated: str, line: str) -> None:
    """Swaps the code of the functions around the line, in memory. Importing a changed copy would take seconds."""
    importlib.import_module(
        "sglang."
        + file.rpartition("/sglang/")[2].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    )
    source = Path(mutated).read_text()
    # Triton's interpreter builds a kernel from its source.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    new = {
        (code.co_qualname, code.co_firstlineno): code
        for code in _codes(compile(source, file, "exec", dont_inherit=True))
    }
    gc.unfreeze()
    functions = [
        item for item in gc.get_objects() if type(item) is FunctionType and item.__code__.co_filename == file
    ]
    gc.freeze()
    swapped = 0
    for function in functions:
        code = new.get((function.__code__.co_qualname, function.__code__.co_firstlineno))
        if code and code.co_firstlineno <= int(line):
            function.__code__, swapped = code, swapped + 1
            InterpretedFunction.rewritten_fn.pop(function, None)
    assert swapped, f"no function of {file} holds line {line}"


if __name__ == "__main__":
    {"trace": trace, "mutate": mutate}[sys.argv[1]](*sys.argv[2:])
