"""Explains a failed import of SGLang by what that release asks for."""

import contextlib
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from .features import SetUpError


def _transformers_asked_for(root: Path) -> str | None:
    """A wheel says it in its metadata, and a checkout in its pyproject.toml."""
    for path in (*root.glob("sglang-*.dist-info/METADATA"), *root.glob("pyproject.toml")):
        if pin := re.search(r"""["' ]transformers ?[=>]= ?(\d+(\.\d+)*)""", path.read_text(errors="replace")):
            return pin[1]
    return None


@contextlib.contextmanager
def naming_an_old_transformers(root: Path) -> Iterator[None]:
    """An older one than SGLang asks for often works, so it is only named once the import has failed."""
    try:
        yield
    except Exception as error:
        asked, installed = _transformers_asked_for(root), metadata.version("transformers")
        if asked is None or Version(installed) >= Version(asked):
            raise
        raise SetUpError(
            f"it asks for transformers {asked}, and fails with {installed}: {type(error).__name__}: {error}"
        ) from error
