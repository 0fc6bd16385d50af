"""Writes files so that no reader, and no interruption, meets half of one."""

import threading
from pathlib import Path

from ..errors import CannotTest


def write_together(contents: dict[Path, bytes]) -> None:
    """If the disk has no room for all of them, none is changed."""
    partials = {path: path.with_name(f".{path.name}.{threading.get_native_id()}") for path in contents}
    try:
        for path, data in contents.items():
            partials[path].write_bytes(data)
        for path, partial in partials.items():
            partial.replace(path)
    except OSError as error:
        raise CannotTest(f"cannot write {path}: {error.strerror}") from error
    finally:
        for partial in partials.values():
            if partial.exists():
                partial.unlink()


def write_whole(path: Path, data: bytes) -> None:
    write_together({path: data})
