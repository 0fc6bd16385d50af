"""Resolves the imports of LoRA's code against the tree, without running them. Many run only on a GPU."""

import ast
import functools
import importlib.util
import re
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...cases.lora_code import is_lora_module, names_lora
from ...cases.observations import Hazard, Locus, Observation
from ...cases.types import ImportsCase
from ..bridge.features import SetUpError
from ..monitors import tracer
from ..place import Place
from ..stand_ins.packages import catches_a_failure

# Diffusion models have a LoRA of their own.
_NOT_SERVING = ("sglang.multimodal_gen", "sglang.test")
_DECLARATION = re.compile(r"\b(?:def|class) \w+|(?:from \S+ )?import (?:\([^)]*|.*)")
_STAR = re.compile(r"^ *from (\S+) import \*", re.MULTILINE)
_MAKES_UP_NAMES = re.compile(r"globals\(\)(\[.*\] =|\.update)|sys\.modules\[__name__\]")
Import = ast.Import | ast.ImportFrom


def _may_fail(node: ast.AST) -> bool:
    """Whether an import in the node's body never runs, or is tried in case it is there."""
    if isinstance(node, ast.If):
        return ast.unparse(node.test).endswith("TYPE_CHECKING")
    return catches_a_failure(node)


def _imports(node: ast.AST, is_loras: bool) -> Iterator[Import]:
    """Those in LoRA's code, and those of it."""
    is_loras = is_loras or names_lora(getattr(node, "name", None) or "")
    for part in ("orelse", "handlers", "finalbody", "cases", *(() if _may_fail(node) else ("body",))):
        for child in getattr(node, part, ()):
            if not isinstance(child, Import):
                yield from _imports(child, is_loras)
            elif is_loras or names_lora(ast.unparse(child)):
                yield child


def _declares_lora(path: Path) -> bool:
    """Spares parsing the file."""
    source = path.read_bytes()
    return b"lora" in source.lower() and names_lora(
        " ".join(_DECLARATION.findall(source.decode(errors="replace")))
    )


@functools.cache
def _exists(root: Path, module: str) -> bool:
    """A native module that has not been built may have a stub."""
    path = root.joinpath(*module.split("."))
    return (
        path.with_suffix(".py").exists() or any(path.rglob("*.py")) or any(path.parent.glob(f"{path.name}.*"))
    )


class _Contents(NamedTuple):
    # That any branch defines.
    names: set[str]
    # The modules whose names it takes with a star.
    starred: list[str]
    may_have_more: bool


@functools.cache
def _contents(root: Path, module: str) -> _Contents:
    path = root.joinpath(*module.split("."))
    source = path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")
    if not source.exists():
        return _Contents(set(), [], may_have_more=not path.is_dir())
    text, package = source.read_text(errors="replace"), ".".join(source.parent.relative_to(root).parts)
    symbols = symtable.symtable(text, str(source), "exec").get_symbols()
    names = {one.get_name() for one in symbols if one.is_local() or one.is_declared_global()}
    starred = [importlib.util.resolve_name(name, package) for name in _STAR.findall(text)]
    return _Contents(names, starred, "__getattr__" in names or bool(_MAKES_UP_NAMES.search(text)))


def _has(root: Path, module: str, name: str, asked: tuple[str, ...] = ()) -> bool:
    names, starred, may_have_more = _contents(root, module)
    if name in names or _exists(root, f"{module}.{name}"):
        return True
    # Only the module itself can say, and importing it for that might need a GPU.
    if may_have_more and (module not in sys.modules or hasattr(sys.modules[module], name)):
        return True
    return any(_has(root, other, name, (*asked, module)) for other in starred if other not in asked)


def _missing(root: Path, module: str, names: list[str]) -> list[str]:
    if not _exists(root, module):
        return [module]
    return [f"{module}.{name}" for name in names if name != "*" and not _has(root, module, name)]


def _wanted(statement: Import, package: str) -> list[tuple[str, list[str]]]:
    """Each module, with the names that are taken from it."""
    names = [alias.name for alias in statement.names]
    if isinstance(statement, ast.Import):
        return [(name, []) for name in names]
    return [(importlib.util.resolve_name("." * statement.level + (statement.module or ""), package), names)]


def _of_sglang(root: Path) -> Iterator[tuple[Path, Import, str, list[str]]]:
    """Each import to resolve: its file, its statement, the module, and the names that are taken from it."""
    for path in sorted((root / "sglang").rglob("*.py")):
        package = ".".join(path.parent.relative_to(root).parts)
        is_loras = is_lora_module(str(path.relative_to(root / "sglang")))
        if package.startswith(_NOT_SERVING) or not (is_loras or _declares_lora(path)):
            continue
        for statement in _imports(ast.parse(path.read_bytes(), path), is_loras):
            for module, names in _wanted(statement, package):
                if module.partition(".")[0] == "sglang" and not module.startswith(_NOT_SERVING):
                    yield path, statement, module, names


def run(case: ImportsCase, place: Place, seen: Observation) -> None:
    root = place.root
    if not (imports := list(_of_sglang(root))):
        raise SetUpError("there is no import of LoRA's to resolve")
    for path, statement, module, names in imports:
        tracer.note_statement(str(path), statement)
        where = f"{path.relative_to(root / 'sglang')}:{statement.lineno}"
        for name in _missing(root, module, names):
            message = f"{where} imports {name}, which is not there"
            seen.hazards.append(Hazard("broken-import", Locus(aspect=name), message))
