"""Derives faults from a file's source by rule. Each changes one expression or statement, and no line number."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .scope import Function

_COMPARISONS: dict[type, str] = {
    **{ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="},
    **{ast.Is: "is not", ast.IsNot: "is", ast.In: "not in", ast.NotIn: "in"},
}
_ONE_WAY: dict[type, str] = {ast.Sub: "-", ast.FloorDiv: "//", ast.Mod: "%", ast.Div: "/"}


@dataclass(frozen=True)
class Mutant:
    id: str
    path: Path
    node: ast.expr | ast.stmt
    replacement: str

    def source(self) -> str:
        node, lines = self.node, self.path.read_bytes().splitlines(keepends=True)
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        padding = "\n" * (last - first)
        text = f"({self.replacement}{padding})" if isinstance(node, ast.expr) else self.replacement + padding
        changed = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        return b"".join([*lines[:first], changed, *lines[last + 1 :]]).decode()


def _text(node: ast.AST) -> str:
    return f"({ast.unparse(node)})"


def _is_stride(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and "stride" in node.id.lower()


def _changes(node: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    if isinstance(node, ast.Compare) and len(node.ops) == 1:
        yield (
            "comparison",
            node,
            f"{_text(node.left)} {_COMPARISONS[type(node.ops[0])]} {_text(node.comparators[0])}",
        )
    if isinstance(node, ast.BinOp):
        left, right, kind = _text(node.left), _text(node.right), type(node.op)
        if kind in (ast.Add, ast.Sub):
            yield "offset", node, f"{left} {'-' if kind is ast.Add else '+'} {right}"
        if kind is ast.BitAnd:
            yield "mask", node, f"{left} | {right}"
        if kind in _ONE_WAY:
            yield "swap", node, f"{right} {_ONE_WAY[kind]} {left}"
        if kind is ast.Mult:
            yield from (
                ("stride", side, f"{_text(side)} + 1") for side in (node.left, node.right) if _is_stride(side)
            )
    if isinstance(node, ast.Call) and re.fullmatch(r"\w+\.stride", ast.unparse(node.func)) and node.args:
        yield "stride", node, f"{_text(node)} + 1"
    if isinstance(node, ast.keyword) and node.arg == "mask":
        yield "unmasked", node.value, f"{_text(node.value)} | True"
    if isinstance(node, ast.Slice):
        bounds = ((node.lower, "+"), (node.upper, "-"))
        yield from (("slice", bound, f"{_text(bound)} {sign} 1") for bound, sign in bounds if bound)


def _only_talks(node: ast.AST) -> bool:
    """Messages, checks and hints to the compiler do not decide what a valid case computes."""
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Call | ast.Await) or bool(
            re.match(r"(logger|warnings)\.|tl\.(static_assert|assume)", ast.unparse(node))
        )
    return isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr | ast.arguments)


def _can_be_dropped(node: ast.AST) -> bool:
    """Without the first binding of a name, any run would end in NameError, which proves nothing."""
    if isinstance(node, ast.Assign):
        return all(isinstance(target, ast.Subscript | ast.Attribute) for target in node.targets)
    return isinstance(node, ast.Expr | ast.AugAssign | ast.Continue | ast.Delete)


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    if not _only_talks(node):
        yield node
        for child in ast.iter_child_nodes(node):
            if child not in (getattr(node, "annotation", None), getattr(node, "returns", None)):
                yield from _walk(child)


def functions(tree: ast.Module) -> Iterator[tuple[str, Function]]:
    for node in tree.body:
        members = (
            [(f"{node.name}.", item) for item in node.body]
            if isinstance(node, ast.ClassDef)
            else [("", node)]
        )
        yield from ((prefix + item.name, item) for prefix, item in members if isinstance(item, Function))


def of_file(path: Path, root: Path) -> Iterator[Mutant]:
    for _, function in functions(ast.parse(path.read_text())):
        for node in (node for part in function.body for node in _walk(part)):
            changes: list[tuple[str, ast.expr | ast.stmt, str]] = list(_changes(node))
            if isinstance(node, ast.stmt) and _can_be_dropped(node):
                changes.append(("dropped", node, "pass"))
            for rule, changed, replacement in changes:
                place = f"{changed.lineno}:{changed.col_offset}-{changed.end_lineno}:{changed.end_col_offset}"
                yield Mutant(
                    f"{path.relative_to(root / 'sglang')}:{place}:{rule}", path, changed, replacement
                )
