"""Some models look for a quantization config in their checkpoint's folder. A case has neither."""

from contextlib import AbstractContextManager
from unittest import mock

from .usage import note


def unquantized(lookup: str) -> AbstractContextManager[object]:
    note("model-folder")
    return mock.patch(lookup, lambda _: None)
