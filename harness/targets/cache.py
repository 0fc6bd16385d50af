"""Unpacked SGLang wheels, shared safely between runs."""

import base64
import contextlib
import csv
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from ...cases.inputs import BadInput
from ..errors import CannotTest
from ..reports.disk import write_whole

# The wheel is only ever read as source, so any platform's will do.
_ANY_WHEEL = ("--only-binary=:all:", "--ignore-requires-python", "--disable-pip-version-check", "--no-input")


def folder(name: str) -> Path:
    """It may not exist, since a cache can be read-only. Whoever has to write there finds that out."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lora-conformance")
    path = Path(os.environ.get("LORA_CONFORMANCE_CACHE") or home, name).absolute()
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path


def _is_intact(tree: Path) -> bool:
    try:
        record = next(tree.glob("sglang-*.dist-info/RECORD"))
        entries = [
            row for row in csv.reader(record.read_text().splitlines()) if row[0].endswith((".py", ".json"))
        ]
        for name, digest, _ in entries:
            found = base64.urlsafe_b64encode(hashlib.sha256((tree / name).read_bytes()).digest()).rstrip(b"=")
            if digest.startswith("sha256=") and digest != f"sha256={found.decode()}":
                return False
    except (OSError, StopIteration, ValueError, IndexError):
        return False
    return bool(entries)


def _unpack(wheel: Path, tree: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tree)


def _cached(key: str, fill: Callable[[Path], None]) -> Path:
    """`fill` is given a scratch path to build the tree at. The tree appears whole or not at all."""
    trees = folder("sglang")
    tree = trees / key
    if _is_intact(tree):
        return tree
    try:
        with FileLock(trees / f"{key}.lock"):
            if _is_intact(tree):
                return tree
            if tree.exists():
                print(
                    f"lora-conformance: the cached copy at {tree} is damaged; replacing it", file=sys.stderr
                )
            with tempfile.TemporaryDirectory(dir=trees, prefix=".partial-") as scratch:
                fill(Path(scratch, "tree"))
                if tree.exists():
                    tree.rename(Path(scratch, "damaged"))
                Path(scratch, "tree").rename(tree)
    except OSError as error:
        raise CannotTest(
            f"cannot write to the cache at {trees}: {error.strerror}; set LORA_CONFORMANCE_CACHE"
        ) from None
    return tree


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "pip"]
    # An environment made by uv has no pip of its own.
    if subprocess.run([*command, "--version"], capture_output=True, check=False).returncode:
        command = [shutil.which("pip") or shutil.which("pip3") or ""]
    if not command[0]:
        raise CannotTest(
            "fetching a release needs pip; install it, or give --sglang a wheel file or a directory"
        )
    return subprocess.run([*command, *arguments, *_ANY_WHEEL], capture_output=True, text=True, check=False)


def _complaint(result: subprocess.CompletedProcess[str]) -> str:
    lines = result.stderr.strip().splitlines() or ["pip failed"]
    unreachable = re.search(r"connection broken by '(\w+)", result.stderr)
    return f"the package index cannot be reached ({unreachable[1]})" if unreachable else lines[-1]


def published_releases() -> list[Version]:
    result = _pip("index", "versions", "sglang")
    listed = re.search(r"^Available versions: (.+)$", result.stdout, re.MULTILINE)
    remembered = folder("sglang") / "releases.txt"
    if listed:
        with contextlib.suppress(CannotTest):
            write_whole(remembered, listed[1].encode())
    try:
        # Offline, the last list and the cached wheels still serve.
        return sorted(map(Version, (listed[1] if listed else remembered.read_text()).split(", ")))
    except (OSError, ValueError):
        raise CannotTest(f"cannot list SGLang's releases: {_complaint(result)}") from None


def release(version: Version) -> Path:
    def download(tree: Path) -> None:
        print(f"lora-conformance: fetching SGLang {version}", file=sys.stderr)
        result = _pip("download", "--no-deps", "--dest", str(tree.parent), f"sglang=={version}")
        if re.search(r"from versions: \d", result.stderr):
            raise BadInput(f"SGLang has no release {version} with a wheel for this platform")
        if result.returncode:
            raise CannotTest(f"cannot fetch SGLang {version}: {_complaint(result)}")
        try:
            _unpack(next(tree.parent.glob("*.whl")), tree)
        except (zipfile.BadZipFile, zlib.error, StopIteration):
            raise CannotTest(f"the download of SGLang {version} is not a sound wheel") from None

    return _cached(str(version), download)


def wheel(path: Path) -> Path:
    def unpack(tree: Path) -> None:
        try:
            _unpack(path, tree)
        except (zipfile.BadZipFile, zlib.error, EOFError):
            raise BadInput(f"{path} is not a wheel, or is damaged") from None
        if not (tree / "sglang/srt").is_dir():
            raise BadInput(f"{path} is not a wheel of SGLang")

    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    return _cached(f"wheel-{digest[:16]}", unpack)
