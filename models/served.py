"""The model classes that a tree of SGLang registers, read from its files without importing them."""

import ast
import functools
import re
from pathlib import Path

FOLDER = "srt/models"
FALLBACK = "transformers"
_ENTRY = re.compile(r"^EntryClass\b.*?(?=^[^\s\])]|\Z)", re.MULTILINE | re.DOTALL)


def file_of(module: str) -> str:
    """Relative to the `sglang` package."""
    return f"{FOLDER}/{module}.py"


@functools.cache
def entry_classes(root: Path) -> dict[str, str]:
    """Maps each class's name to the module of SGLang's that registers it."""
    return {
        node.id: path.stem
        for path in sorted((root / "sglang" / FOLDER).glob("*.py"))
        for statement in _ENTRY.findall(path.read_text(errors="replace"))
        for assigned in ast.parse(statement).body
        for node in ast.walk(getattr(assigned, "value", assigned))
        if isinstance(node, ast.Name)
    }
