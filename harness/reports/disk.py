"""Writes a file so that no reader, and no interruption, meets half of it."""

import threading
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{threading.get_native_id()}")
    partial.write_bytes(data)
    partial.replace(path)
