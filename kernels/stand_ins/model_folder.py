"""Inkling looks for a quantization config in its checkpoint's folder. A case has neither."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

from .usage import note


@contextlib.contextmanager
def unquantized(family: str) -> Iterator[None]:
    if family != "inkling":
        yield
        return
    note("model-folder")
    look_up = mock.patch(
        "sglang.srt.models.inkling_common.quantization.get_quantization_config", lambda _: None
    )
    # Its launcher would have set this.
    with look_up, mock.patch.dict(os.environ, SGLANG_ENABLE_UNIFIED_RADIX_TREE="1"):
        yield
