"""Inkling looks for a quantization config in its checkpoint's folder. A case has neither."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from .usage import note


@contextlib.contextmanager
def unquantized(family: str) -> Iterator[None]:
    if family != "inkling":
        yield
        return
    note("model-folder")
    with mock.patch("sglang.srt.models.inkling_common.quantization.get_quantization_config", lambda _: None):
        yield
