"""The model classes that a tree of SGLang registers, read from its files without importing them."""

import ast
import functools
import re
from pathlib import Path

FOLDER = "sglang/srt/models"
FALLBACK = "transformers"
_ENTRY = re.compile(r"^EntryClass\b.*?(?=^[^\s\])]|\Z)", re.MULTILINE | re.DOTALL)


@functools.cache
def entry_classes(root: Path) -> dict[str, str]:
    """Maps each class's name to the module of SGLang's that registers it."""
    return {
        node.id: path.stem
        for path in sorted((root / FOLDER).glob("*.py"))
        for statement in _ENTRY.findall(path.read_text(errors="replace"))
        for assigned in ast.parse(statement).body
        for node in ast.walk(getattr(assigned, "value", assigned))
        if isinstance(node, ast.Name)
    }


def differs(root: Path, base: Path, file: Path) -> bool:
    """Whether two trees differ in a file, which either may lack."""
    first, second = ((tree / file).read_bytes() if (tree / file).is_file() else None for tree in (root, base))
    return first != second
