"""Resolves the imports of LoRA's code against the tree, without running them. Many run only on a GPU."""

import ast
import functools
import importlib.util
import re
import symtable
from collections.abc import Iterator
from pathlib import Path

from ...cases.lora_code import is_lora_module, names_lora
from ...cases.observations import Hazard, Locus, Observation
from ...cases.types import ImportsCase
from ..monitors import tracer
from ..place import Place

# Diffusion models have a LoRA of their own.
_NOT_SERVING = ("sglang.multimodal_gen", "sglang.test")
_DECLARATION = re.compile(r"\b(?:def|class) \w+|(?:from \S+ )?import (?:\([^)]*|.*)")
Import = ast.Import | ast.ImportFrom


def _may_fail(node: ast.AST) -> bool:
    """Whether an import in the node's body never runs, or is tried in case it is there."""
    if isinstance(node, ast.If):
        return ast.unparse(node.test).endswith("TYPE_CHECKING")
    if isinstance(node, ast.With):
        return "suppress(" in ast.unparse(node.items[0])
    return isinstance(node, ast.Try) and any(not isinstance(one.body[-1], ast.Raise) for one in node.handlers)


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
    text = path.read_text(errors="replace")
    return "lora" in text.lower() and names_lora(" ".join(_DECLARATION.findall(text)))


@functools.cache
def _names_in(source: Path) -> set[str] | None:
    """All that any branch defines. None if the module can make up more."""
    text = source.read_bytes()
    table = symtable.symtable(text, str(source), "exec")  # type: ignore[arg-type]
    names = {one.get_name() for one in table.get_symbols() if one.is_local() or one.is_declared_global()}
    is_open = "__getattr__" in names or any(
        way in text for way in (b"import *", b"globals()", b"sys.modules[")
    )
    return None if is_open else names


@functools.cache
def _exists(path: Path) -> bool:
    """A native module that has not been built may have a stub."""
    return (
        path.with_suffix(".py").exists() or any(path.parent.glob(f"{path.name}.*")) or any(path.rglob("*.py"))
    )


def _missing(root: Path, module: str, names: list[str]) -> Iterator[str]:
    path = root.joinpath(*module.split("."))
    if not _exists(path):
        yield module
        return
    source = path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")
    defined = _names_in(source) if source.exists() else set() if path.is_dir() else None
    for name in names if defined is not None else ():
        if name not in (*(defined or ()), "*") and not _exists(path / name):
            yield f"{module}.{name}"


def _wanted(statement: Import, package: str) -> list[tuple[str, list[str]]]:
    """Each module, with the names that are taken from it."""
    names = [alias.name for alias in statement.names]
    if isinstance(statement, ast.Import):
        return [(name, []) for name in names]
    return [(importlib.util.resolve_name("." * statement.level + (statement.module or ""), package), names)]


def run(case: ImportsCase, place: Place, seen: Observation) -> None:
    root = place.root
    for path in sorted((root / "sglang").rglob("*.py")):
        file = str(path.relative_to(root / "sglang"))
        package = ".".join(path.parent.relative_to(root).parts)
        is_loras = is_lora_module(file)
        if package.startswith(_NOT_SERVING) or not (is_loras or _declares_lora(path)):
            continue
        for statement in _imports(ast.parse(path.read_bytes(), path), is_loras):
            for module, names in _wanted(statement, package):
                if module.partition(".")[0] != "sglang" or module.startswith(_NOT_SERVING):
                    continue
                tracer.note_statement(str(path), statement)
                for name in _missing(root, module, names):
                    message = f"{file}:{statement.lineno} imports {name}, which is not there"
                    seen.hazards.append(Hazard("broken-import", Locus(aspect=name), message))
