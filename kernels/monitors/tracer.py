"""Notes which of the watched statements a case runs, and the numbers that their conditions compare.

A call is compiled in ahead of each such statement, in memory, so all other code runs at full speed. The notes go
to a file that forks share, and so outlast an engine's killed processes.
"""

import ast
import builtins
import functools
import inspect
import linecache
import os
import struct
import sys
from pathlib import Path
from typing import Any

import torch
from triton.runtime import interpreter

from ...cases.observations import Observation
from ..bridge.features import around
from .shared_log import SharedLog

# By file: a statement's line and column, its number, and what to do: note, measure, import or read.
Probes = dict[str, list[tuple[int, int, int, str]]]
# A statement's number, which of its operands (-1 for none), and that operand's value.
_NOTE = struct.Struct("iiq")
_ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)

_probes: dict[str, dict[tuple[int, int], tuple[int, str]]] = {}
_log = SharedLog()
# What this process has noted during the case.
_largest: dict[tuple[int, int], int] = {}
# The statements that ran before any worker was forked.
on_import: set[int] = set()


def _note(number: int, operand: int = -1, value: int = 0) -> None:
    # torch.compile would try to put the note into its graph.
    if not torch.compiler.is_compiling() and _largest.get((number, operand), -1) < value:
        _largest[number, operand] = value
        _log.append(_NOTE.pack(number, operand, value))


def _measure(number: int, operand: int, value: Any) -> Any:
    if not torch.compiler.is_compiling():
        size = value
        if type(value).__name__ == "tensor" and value.handle.data.size == 1:
            # A scalar in an interpreted kernel.
            size = value.handle.data.item()
        if type(size) is int and size < 1 << 62:
            _note(number, operand, size)
    return value


def _call(name: str, at: ast.AST, *arguments: int | ast.expr) -> ast.Call:
    given = [ast.Constant(one) if isinstance(one, int) else one for one in arguments]
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), given, []), at)


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, path: str, indent: int = 0) -> None:
        self._probes, self._indent = _probes[path], indent
        self._measured: int | None = None
        self._operands = 0

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt):
            return super().visit(node)
        number, how = self._probes.get((node.lineno, node.col_offset + self._indent), (None, ""))
        self._measured, self._operands = number if how == "measure" else None, 0
        self.generic_visit(node)
        if number is None:
            return node
        note = ast.copy_location(ast.Expr(_call("__note_statement__", node, number)), node)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body.insert(int(ast.get_docstring(node) is not None), note)
            return node
        return [note, node]

    def visit_Compare(self, node: ast.Compare) -> ast.Compare:
        self.generic_visit(node)
        if self._measured is not None and all(isinstance(operator, _ORDERS) for operator in node.ops):
            sides = enumerate([node.left, *node.comparators], self._operands)
            measured: list[ast.expr] = [
                _call("__note_operand__", one, self._measured, i, one) for i, one in sides
            ]
            node.left, node.comparators = measured[0], measured[1:]
            # Neighbouring numbers are then always the two sides of one comparison.
            self._operands += len(node.ops) + 2
        return node


def probes_in(path: str) -> str:
    """Says how the file is compiled, for a cache's key."""
    return str(_probes.get(path, ""))


def instrumented(tree: ast.Module, path: str) -> ast.Module:
    return ast.fix_missing_locations(_Instrumenter(path).visit(tree)) if path in _probes else tree


def _instrument_kernels() -> None:
    """The interpreter compiles a kernel anew from its source."""

    @around(interpreter.FunctionRewriter, "_compile_and_exec")
    def compile_kernel(stock: Any, rewriter: Any, tree: ast.Module) -> Any:
        if (path := rewriter.fn.__code__.co_filename) in _probes:
            head = linecache.getline(path, tree.body[0].lineno)
            tree = ast.fix_missing_locations(_Instrumenter(path, len(head) - len(head.lstrip())).visit(tree))
        return stock(rewriter, tree)


@functools.cache
def _statements_of(function: Any) -> frozenset[int]:
    """Those of a kernel, and of the kernels that it calls."""
    code = function.__code__
    lines, first = inspect.getsourcelines(function)
    probes = _probes.get(code.co_filename, {})
    own = (number for (line, _), (number, _) in probes.items() if first <= line < first + len(lines))
    named = (function.__globals__.get(name) for name in code.co_names)
    called = (one.fn for one in named if type(one).__name__ == "JITFunction" and one.fn is not function)
    return frozenset(own).union(*map(_statements_of, called))


def note_launch(kernel: Any) -> None:
    """Nothing can be seen inside a kernel on a GPU."""
    for number in _statements_of(kernel.fn) if _probes else ():
        _note(number)


def note_statement(path: str, statement: ast.stmt) -> None:
    """For one that has been tested without running."""
    if probe := _probes.get(path, {}).get((statement.lineno, statement.col_offset)):
        _note(probe[0])


def _watch_reads(files: dict[str, int]) -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_by_name = event == "open" and isinstance(arguments[0], str | Path)
        if is_by_name and (number := files.get(os.path.normpath(arguments[0]))) is not None:
            _note(number)

    sys.addaudithook(on_event)


def begin() -> None:
    """Starts this process's own notes."""
    _log.renew()


def install(root: Path, probes: Probes) -> None:
    """Call before SGLang is imported."""
    data: dict[str, int] = {}
    for file, own in probes.items():
        path = str(root / "sglang" / file)
        if own[0][3] == "read":
            data[path] = own[0][2]
        else:
            _probes[path] = {(line, column): (number, how) for line, column, number, how in own}
    vars(builtins).update(__note_statement__=_note, __note_operand__=_measure)
    if _probes:
        _instrument_kernels()
    if data:
        _watch_reads(data)


@functools.lru_cache(maxsize=1)
def _caches(_modules_imported: int) -> list[Any]:
    modules = (
        module for name, module in list(sys.modules.items()) if "lora" in name and name.startswith("sglang.")
    )
    watched = [module for module in modules if vars(module).get("__file__") in _probes]
    values = ((module, value) for module in watched for value in vars(module).values())
    return [
        v
        for module, v in values
        if isinstance(v, functools._lru_cache_wrapper) and v.__module__ == module.__name__
    ]


def take(seen: Observation) -> None:
    """Moves the notes into `seen`."""
    for number, operand, value in _NOTE.iter_unpack(_log.take()):
        if operand < 0:
            seen.reached.add(number)
        else:
            seen.operands[number, operand] = max(value, seen.operands.get((number, operand), 0))
    _largest.clear()
    # What a case runs must not depend on the cases before it.
    for cache in _caches(len(sys.modules)) if _probes else ():
        cache.cache_clear()


def end_import() -> None:
    take(seen := Observation())
    on_import.update(seen.reached)


def keep_imports_of(warm_up: Observation) -> None:
    """Nobody judges that case, but the files that it has imported serve all later ones."""
    outside = (number for probes in _probes.values() for number, how in probes.values() if how == "import")
    on_import.update(warm_up.reached.intersection(outside))
