"""Explains a failed import of SGLang by what that release asks for."""

import re
from importlib import metadata
from pathlib import Path

from packaging.version import Version


def _transformers_asked_for(root: Path) -> str | None:
    """A wheel says it in its metadata, and a checkout in its pyproject.toml."""
    for path in (*root.glob("sglang-*.dist-info/METADATA"), *root.glob("pyproject.toml")):
        if pin := re.search(r"""["' ]transformers ?[=>]= ?(\d+(\.\d+)*)""", path.read_text(errors="replace")):
            return pin[1]
    return None


def explained(error: BaseException, root: Path) -> str:
    """An older transformers than SGLang asks for often works, so it is only named once the import has failed."""
    asked, installed = _transformers_asked_for(root), metadata.version("transformers")
    cause = f"{type(error).__name__}: {error}"
    if asked is None or Version(installed) >= Version(asked):
        return cause
    return f"it asks for transformers {asked}, and fails with {installed}: {cause}"
