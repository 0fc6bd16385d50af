"""Splits a file into statements, in a form in which comments, docstrings, type hints and formatting are not seen."""

import ast
import copy
import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

Function = ast.FunctionDef | ast.AsyncFunctionDef
# def: runs when the function is entered. talk: only raises or logs. data: a whole file that is not Python.
Form = Literal["def", "import", "talk", "plain", "data"]
UNPARSABLE = (SyntaxError, ValueError, RecursionError)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_LOGGING = re.compile(
    r"(\w*logg(er|ing)|warnings)\.\w+\(|(print|log)\w*\(|tl\.(static|device)_(assert|print)\("
)


class Statement(Struct, gc=False):
    """Of a compound statement, only the head."""

    # Relative to the `sglang` package.
    file: str
    line: int
    column: int = 0
    # The outermost function around it, with its class. Empty outside functions.
    function: str = ""
    text: str = ""
    form: Form = "plain"
    # The position of the statement that has to run before this one can.
    after: int | None = None
    is_changed: bool = False
    # Whether it counts in a run's figures, if it is changed.
    is_counted: bool = True
    # It is LoRA's own code.
    is_own: bool = False

    @property
    def place(self) -> str:
        """Names its function, among those of all files."""
        return f"{self.file}:{self.function}"


def _head(node: ast.AST) -> str:
    """The node without its blocks, and without the type hints that Triton ignores too."""
    head = copy.copy(node)
    vars(head).update({name: [] for name in _BLOCKS if hasattr(head, name)})
    if isinstance(head, Function):
        head.returns, head.args = None, copy.deepcopy(head.args)
        for argument in ast.walk(head.args):
            if isinstance(argument, ast.arg) and "constexpr" not in ast.dump(argument):
                argument.annotation = None
    return ast.dump(head)


def _is_inert(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return getattr(node.test, "id", getattr(node.test, "attr", "")) == "TYPE_CHECKING" and not node.orelse
    is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
    return is_future or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _blocks(node: ast.stmt) -> Iterator[tuple[str, list[ast.stmt]]]:
    for name in _BLOCKS:
        block = getattr(node, name, [])
        if name in ("handlers", "cases"):
            yield from ((_head(clause), clause.body) for clause in block)
        elif block:
            yield f"{node.name if isinstance(node, ast.ClassDef) else type(node).__name__}.{name}", block


def _form(node: ast.stmt, text: str) -> Form:
    if isinstance(node, Function):
        return "def"
    if isinstance(node, ast.Import | ast.ImportFrom):
        return "import"
    logs = isinstance(node, ast.Expr) and _LOGGING.match(text)
    return "talk" if logs or isinstance(node, ast.Raise | ast.Assert) else "plain"


class Scope:
    """The statements of one function, or all those outside functions."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        # For each statement, the blocks that it lies in.
        self.paths: list[tuple[str, ...]] = []
        # For each statement, a hash of its lines as they are written, and its syntax tree.
        self.written: list[int] = []
        self.nodes: list[ast.stmt] = []

    def keys(self, other: "Scope") -> list[object]:
        """What to compare with the other's. Syntax is slow to compare, so what both write alike is spared that."""
        ours, theirs = Counter(self.written), Counter(other.written)
        has_syntax = self.nodes and other.nodes
        return [
            (path, _head(self.nodes[position]) if has_syntax and ours[lines] != theirs[lines] else lines)
            for position, (path, lines) in enumerate(zip(self.paths, self.written, strict=True))
        ]


def scopes_of(file: str, source: bytes) -> dict[str, Scope]:
    """By a function's name, or "" for the rest. Raises one of UNPARSABLE."""
    tree, lines = ast.parse(source), importlib.util.decode_source(source).split("\n")
    scopes = {"": Scope()}

    def lines_of(node: ast.stmt) -> list[str]:
        first = min([node.lineno, *(one.lineno for one in getattr(node, "decorator_list", ()))])
        body = getattr(node, "body", None)
        return lines[first - 1 : max(node.lineno, body[0].lineno - 1) if body else node.end_lineno]

    def add(
        block: list[ast.stmt], function: str, owner: str, path: tuple[str, ...], after: int | None
    ) -> None:
        for node in (node for node in block if not _is_inert(node)):
            opens = not function and isinstance(node, Function)
            name = owner + node.name if opens else function  # type: ignore[attr-defined]
            scope, own_lines, own_path = (
                scopes.setdefault(name, Scope()),
                lines_of(node),
                () if opens else path,
            )
            text = " ".join(line.partition("  # ")[0].strip() for line in own_lines).strip()
            position = len(scope.statements)
            scope.statements.append(
                Statement(
                    file,
                    node.lineno,
                    node.col_offset,
                    name,
                    text,
                    _form(node, text),
                    None if opens else after,
                )
            )
            scope.paths.append(own_path)
            scope.written.append(hash(tuple(own_lines)))
            scope.nodes.append(node)
            inner = f"{owner}{node.name}." if isinstance(node, ast.ClassDef) else owner
            for label, statements in _blocks(node):
                add(statements, name, inner, (*own_path, label), position)
            after = after if isinstance(node, Function) else position

    add(tree.body, "", "", (), None)
    for scope in scopes.values():
        # A function that only raises, or does nothing, is there to be overridden.
        is_stub = all(one.form in ("def", "talk") or one.text == "pass" for one in scope.statements)
        for statement in scope.statements:
            statement.is_counted = not is_stub and statement.form != "talk"
    return scopes
