"""Compiles LoRA's files, in memory, so that they ask the stand-ins what no patch of an object could answer.

On a CPU, their tests for a GPU then hold. On any device, each rank goes through a set in an order of its own.
"""

import ast
import functools
import hashlib
from pathlib import Path
from typing import Any

from ...cases.lora_code import is_lora_module

# An adapter's weights on the host pass through these, so there a test for a GPU may rightly fail.
_LOADERS = ("srt/lora/lora.py", "srt/lora/mem_pool.py")
_SCHEDULER = "srt/managers/scheduler.py"
_ITERATING = {"list", "tuple", "iter", "enumerate", "zip", "sorted", "min", "max", "fromkeys", "extend"}


def _name(name: str, at: ast.AST) -> ast.Name:
    return ast.copy_location(ast.Name(name, ast.Load()), at)


def _call(name: str, argument: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(_name(name, argument), [argument], []), argument)


class _CudaModule(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> Any:
        is_the_module = node.attr == "cuda" and getattr(node.value, "id", None) == "torch"
        return _name("__cuda__", node) if is_the_module else self.generic_visit(node)


class _DeviceTests(ast.NodeTransformer):
    def visit_Constant(self, node: ast.Constant) -> Any:
        return _name("__gpu__", node) if node.value == "cuda" else node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.generic_visit(node)
        is_a_test = node.attr == "is_cuda" and isinstance(node.ctx, ast.Load)
        return _call("__is_cuda__", node.value) if is_a_test else node

    def visit_JoinedStr(self, node: ast.AST) -> Any:
        return node

    visit_MatchValue = visit_JoinedStr


class _SetOrder(ast.NodeTransformer):
    def visit_For(self, node: Any) -> Any:
        self.generic_visit(node)
        node.iter = _call("__in_order__", node.iter)
        return node

    visit_comprehension = visit_For

    def visit_Starred(self, node: ast.Starred) -> Any:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _call("__in_order__", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        called = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if called == "pop" and isinstance(node.func, ast.Attribute) and not (node.args or node.keywords):
            return _call("__pop__", node.func.value)
        if called in _ITERATING and (called not in ("min", "max") or len(node.args) == 1):
            node.args = [a if isinstance(a, ast.Starred) else _call("__in_order__", a) for a in node.args]
        return node


class Rewriter:
    def __init__(self, root: Path, device: str) -> None:
        self._package, self._on_a_cpu = f"{root}/sglang/", device == "cpu"

    def _steps(self, path: str) -> list[type[ast.NodeTransformer]]:
        file = path.removeprefix(self._package)
        if not is_lora_module(file):
            return [_SetOrder] if file == _SCHEDULER else []
        if not self._on_a_cpu:
            return [_SetOrder]
        return [_SetOrder, _CudaModule] if file in _LOADERS else [_SetOrder, _CudaModule, _DeviceTests]

    @functools.cached_property
    def _version(self) -> str:
        return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()

    def key(self, path: str) -> str:
        """Says how the file is rewritten, for a cache. Empty if it is not."""
        return "".join(step.__name__ + self._version for step in self._steps(path))

    def tree(self, source: bytes, path: str) -> ast.Module:
        tree = ast.parse(source, path)
        for step in self._steps(path):
            step().visit(tree)
        return tree
