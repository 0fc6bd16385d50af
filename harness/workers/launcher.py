"""Starts and stops the fork server, from which all workers come."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..targets import cache
from .messages import PROBES, UNWATCHED, Watching

Variables = tuple[tuple[str, str], ...]
_EVERYWHERE = {
    # Left alone, SGLang's address discovery may reach for a public address.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TQDM_DISABLE": "1",
    # SGLang iterates over sets of names and ids.
    "PYTHONHASHSEED": "0",
    "PYTHONOPTIMIZE": "",
}
_BY_DEVICE = {
    "cpu": {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
    "compiler": {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
    # Left alone, Triton multiplies float32 with 11 bits, and no bound on a whole model would be of use.
    "cuda": {"TRITON_INTERPRET": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TRITON_F32_DEFAULT": "ieee"},
}
# A Unix socket's path has room for 107 bytes.
_LONGEST_TEMPORARY_PATH = 50


def _scratch_space() -> str:
    """Every case writes adapters and removes them, which takes a tenth of its time on a disk."""
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free >= 2 << 30:
        return "/dev/shm"
    return tempfile.gettempdir() if len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH else "/tmp"


def _note_exit(server: "subprocess.Popen[bytes]", home: Path) -> None:
    """Only its parent learns how the server ended, and every pytest worker needs to know."""
    code = server.wait()
    with contextlib.suppress(OSError):
        (home / "server.exit").write_text(str(code))


def new_home() -> Path:
    return Path(tempfile.mkdtemp(prefix="lora-conformance-", dir=_scratch_space()))


def environment_for(device: str, home: Path, variables: Variables = ()) -> dict[str, str]:
    # Compilers run programs and load libraries from the temporary folder, which shared memory may forbid.
    temporary = {"TMPDIR": str(home)} if device == "cpu" else {}
    return os.environ | dict(variables) | _EVERYWHERE | _BY_DEVICE[device] | temporary


@contextlib.contextmanager
def fork_server(
    root: Path,
    device: str,
    launcher: Sequence[str] = (),
    watching: Watching = UNWATCHED,
    variables: Variables = (),
    probes: bytes = b"{}",
) -> Iterator[Path]:
    """Yields at once, with the private folder that holds the server's socket. The import goes on behind it."""
    bytecode, home = cache.folder("bytecode"), new_home()
    (home / PROBES).write_bytes(probes)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(home / "socket"))
        listener.listen(256)
        log = None if watching.output else stack.enter_context((home / "server.log").open("wb"))
        terminal = stack.enter_context(os.fdopen(os.dup(0))).fileno() if watching.debugger else None
        shown = json.dumps([watching.output, terminal, watching.rank])
        arguments = map(str, (home, root, device, bytecode, listener.fileno(), shown))
        server = subprocess.Popen(
            [*launcher, sys.executable, "-P", "-u", "-m", f"{__package__}.fork_server", *arguments],
            env=environment_for(device, home, variables),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno(), *filter(None, [terminal])],
            start_new_session=True,
        )
    threading.Thread(target=_note_exit, args=(server, home), daemon=True).start()
    try:
        yield home
    finally:
        assert server.stdin
        server.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(10)
        server.kill()
        shutil.rmtree(home, ignore_errors=True)
