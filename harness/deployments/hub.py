"""Fetches files from Hugging Face."""

import contextlib
from pathlib import Path

from ...cases.inputs import BadInput
from ..errors import one_line
from . import secrets


def fetched(name: str, patterns: list[str], what: str, **options: str | None) -> Path:
    """The folder with those of a repository's top-level files that match."""
    # Imported here, since only an id needs it. It comes with transformers.
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*", **options))  # type: ignore[call-overload]
    except Exception as error:
        reason = secrets.hidden(one_line(str(error).strip().partition("\n")[0]))[:200]
        raise BadInput(
            f"the {what} {name} does not exist here, and cannot be fetched from Hugging Face: {reason}"
        ) from None


def cached_config(name: str, revision: str | None) -> Path | None:
    """Looks at this machine's copy alone."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        if isinstance(found := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(found)
    return None
