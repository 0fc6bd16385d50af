"""Keeps the warnings that SGLang logs during a case, in whichever of the case's processes."""

import logging
import os
import tempfile

_MOST_KEPT, _LONGEST = 20, 400
# Every tiny model gets these, for want of tuned tiles and of settings for sampling.
_ROUTINE = ("Using default MoE kernel config", "Using default W8A8", "Failed to load generation config")


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.file: int | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.file is not None and record.levelno == logging.WARNING:
            text = " ".join(record.getMessage().split())
            if not text.startswith(_ROUTINE):
                os.write(self.file, f"{record.name}: {text[:_LONGEST]}\n".encode(errors="backslashreplace"))


_keeper = _Keeper()


def keep_warnings() -> None:
    """Call it in a new worker. The processes of its engines inherit the file."""
    with tempfile.TemporaryFile("a+b") as file:
        _keeper.file = os.dup(file.fileno())
    logging.getLogger("sglang").addHandler(_keeper)


def take_warnings() -> list[str]:
    """The warnings since the last call. LoRA's come first."""
    if _keeper.file is None or not (size := os.fstat(_keeper.file).st_size):
        return []
    lines = os.pread(_keeper.file, size, 0).decode().splitlines()
    os.ftruncate(_keeper.file, 0)
    os.lseek(_keeper.file, 0, os.SEEK_SET)
    return sorted(dict.fromkeys(lines), key=lambda line: "lora" not in line.lower())[:_MOST_KEPT]
