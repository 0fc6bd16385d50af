"""Placeholders for packages that SGLang imports but that LoRA does not need.

A placeholder is handed only to an unguarded import in SGLang's own files, and never enters sys.modules.
So `try: import` and `find_spec` still see the package as missing.
"""

import ast
import builtins
import dis
import functools
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .usage import StandInError, note

# What an import that failed for want of a package raised, to save searching for it again.
_missing: dict[str, ImportError] = {}
# Parts of SGLang that LoRA does not need, and that can fail to import for want of a package.
_UNNEEDED = ("sglang.srt.managers.multimodal_processor",)
# With a placeholder for one of these, the import would fail later, and for a reason that hides this one.
_NEEDED = ("pydantic", "zmq", "dill", "einops")
# Names that a stand-in supplies inside a missing package.
supplied: dict[str, Any] = {}


def _during_import() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").startswith("sglang"):
            return True
        frame = frame.f_back
    return False


def _is_importing_names() -> bool:
    caller = sys._getframe(2)
    return caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]


class Placeholder(type):
    """A class, so that it can be subclassed, annotated with and tested against at import time."""

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], **_: Any) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, body)
        # SGLang's subclass of a placeholder is an ordinary class.
        real = tuple(base for base in bases if not isinstance(base, Placeholder))
        return type(name, real, body | _ANY_SCHEMA)

    def __getattr__(cls, name: str) -> Any:
        # Private names can be imported, but Python and pydantic probe a class for theirs.
        if name.startswith("__") or (name.startswith("_") and not _is_importing_names()):
            raise AttributeError(name)
        path = f"{cls.__name__}.{name}"
        return supplied[path] if path in supplied else placeholder(path)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not _during_import():
            raise StandInError(f"SGLang called {cls.__name__}, from a package that is not installed")
        decorates = len(args) == 1 and not kwargs and callable(args[0])
        return args[0] if decorates else cls

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __iter__(cls) -> Any:
        return iter(())


def _any_schema(*_: Any) -> Any:
    from pydantic_core import core_schema

    return core_schema.any_schema()


_ANY_SCHEMA = {"__get_pydantic_core_schema__": classmethod(_any_schema)}


@functools.cache
def placeholder(path: str) -> Any:
    return Placeholder(path, (), _ANY_SCHEMA | {"__version__": "0"})


def catches_a_failure(node: ast.AST) -> bool:
    """Whether the code goes on if an import in the node's body fails."""
    if isinstance(node, ast.With):
        return "suppress" in ast.unparse(node.items[0])
    return isinstance(node, ast.Try) and any(not isinstance(one.body[-1], ast.Raise) for one in node.handlers)


@functools.cache
def _guarded_lines(filename: str) -> list[range]:
    tree = ast.parse(Path(filename).read_bytes())
    guards: list[Any] = [node for node in ast.walk(tree) if catches_a_failure(node)]
    return [range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1) for node in guards]


def _is_guarded(importer: FrameType) -> bool:
    """Most imports have no handler at all, which the bytecode tells without parsing the file."""
    handlers = dis.Bytecode(importer.f_code).exception_entries  # type: ignore[attr-defined]
    return any(entry.start <= importer.f_lasti < entry.end for entry in handlers) and any(
        importer.f_lineno in lines for lines in _guarded_lines(importer.f_code.co_filename)
    )


def _skip_missing_operators() -> None:
    """SGLang describes a missing package's operators to torch, which would raise."""
    stock = torch.library.register_fake

    def register_fake(name: Any, function: Any = None, /, **options: Any) -> Any:
        if isinstance(name, str) and name.partition("::")[0] in _missing:
            return function or (lambda decorated: decorated)
        return stock(name, function, **options)

    torch.library.register_fake = register_fake


def install() -> None:
    _skip_missing_operators()
    stock_import = builtins.__import__

    def importing(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0]
        if name.startswith(_UNNEEDED) and fromlist:
            try:
                return stock_import(name, globals, locals, fromlist, level)
            except (ImportError, StandInError):
                note("missing-packages")
                return placeholder(name)
        if (
            level
            or package == "sglang"
            or not globals
            or not globals.get("__name__", "").startswith("sglang")
        ):
            return stock_import(name, globals, locals, fromlist, level)
        if package not in _missing:
            try:
                return stock_import(name, globals, locals, fromlist, level)
            except ImportError as error:
                if package in sys.modules or package in _NEEDED:
                    raise
                _missing[package] = error.with_traceback(None)
        if _is_guarded(sys._getframe(1)):
            raise ModuleNotFoundError(str(_missing[package]), name=package)
        note("missing-packages")
        return placeholder(name if fromlist else package)

    builtins.__import__ = importing
